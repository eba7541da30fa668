"""Records what an installed vLLM's own `serve` parser accepts, so that the tests need no vLLM.

python tests/recipes/vllm_arguments.py      writes tests/recipes/vllm_arguments/VERSION.json
"""

import dataclasses
import json
from pathlib import Path


def serve_parser():
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    # The parser's defaults need a platform, and a machine with no accelerator has none.
    vllm.platforms._current_platform = CpuPlatform()
    from vllm.entrypoints.cli.serve import FlexibleArgumentParser, make_arg_parser

    return make_arg_parser(FlexibleArgumentParser())


def main():
    import vllm

    parser = serve_parser()
    from vllm.config import CompilationConfig, CUDAGraphMode, KVTransferConfig, PassConfig

    flags = {flag: action.nargs != 0 for flag, action in parser._option_string_actions.items()}
    record = {
        "switches": " ".join(sorted(flag for flag, takes_value in flags.items() if not takes_value)),
        "options": " ".join(sorted(flag for flag, takes_value in flags.items() if takes_value)),
        "graph modes": " ".join(mode.name for mode in CUDAGraphMode),
    }
    for config in (CompilationConfig, PassConfig, KVTransferConfig):
        record[config.__name__] = " ".join(field.name for field in dataclasses.fields(config))
    file = Path(__file__).with_suffix("") / f"{vllm.__version__}.json"
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(record, indent=1) + "\n")


if __name__ == "__main__":
    main()
