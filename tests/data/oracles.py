"""Runs the programs that the data commands replace, from where they lie. The benchmarks time them too.

python oracles.py FOLDER SPECIAL,TOKENS --vocab_path ... --train_path ...
"""

import importlib.machinery
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

# Gives the Go package what it lacks, a way in: JSONL on stdin, and each text's length and ids as int32 on stdout.
GO_EXPORT = """package qwen
func (t *Tokenizer) Embed(instruction, text string, max int) ([]int, error) {
	return t.encodeModelInput(renderInstructionInput(instruction, text), max)
}
"""
GO_MAIN = """package main
import ("bufio"; "encoding/binary"; "encoding/json"; "os"; "strconv"; "oracle/qwen")
func main() {
	tokenizer, err := qwen.LoadTokenizer(os.Args[1])
	if err != nil { panic(err) }
	max, _ := strconv.Atoi(os.Args[2])
	in, out := json.NewDecoder(bufio.NewReader(os.Stdin)), bufio.NewWriter(os.Stdout)
	defer out.Flush()
	for in.More() {
		var record struct{ Text string }
		if err := in.Decode(&record); err != nil { panic(err) }
		ids, err := tokenizer.Embed(os.Args[3], record.Text, max)
		if err != nil { panic(err) }
		row := []int32{int32(len(ids))}
		for _, id := range ids { row = append(row, int32(id)) }
		binary.Write(out, binary.LittleEndian, row)
	}
}
"""


def load(path):
    loader = importlib.machinery.SourceFileLoader("replaced", str(path))
    module = importlib.util.module_from_spec(importlib.util.spec_from_loader("replaced", loader))
    exec(compile(path.read_text(), str(path), "exec"), vars(module))
    return module


def build_go(replaced, folder):
    (folder / "qwen").mkdir(parents=True, exist_ok=True)
    shutil.copyfile(replaced / "qwen_embedding_tokenizer.go.txt", folder / "qwen" / "tokenizer.go")
    (folder / "qwen" / "export.go").write_text(GO_EXPORT)
    (folder / "main.go").write_text(GO_MAIN)
    (folder / "go.mod").write_text("module oracle\ngo 1.19\n")
    subprocess.run(["go", "build", "-buildvcs=false"], cwd=folder, check=True, env=os.environ | {"GOPROXY": "off"})
    return folder / "oracle"


def dialogue_command(python, replaced, special, vocabulary, source, output):
    paths = {"vocab": vocabulary, "train": source, "save": output, "log": f"{output}.log"}
    return [python, __file__, replaced, ",".join(special), *(f"--{name}_path={path}" for name, path in paths.items())]


def _run_dialogue(replaced, special):
    import transformers

    def tokenizer(vocab_file, **tokens):
        """transformers 5 renamed the argument, and ignores the old name."""
        return transformers.BertTokenizerFast(vocab_file, **tokens)

    # It imports these and never uses them; `chatbot` is its own project's configuration.
    unused = dict.fromkeys(["BertTokenizer", "GPT2TokenizerFast", "GPT2LMHeadModel"])
    stand_ins = dict.fromkeys(["pandas", "jieba", "jieba.analyse", "chatbot"], SimpleNamespace())
    stand_ins["chatbot.config"] = SimpleNamespace(
        config={"mask_token": dict.fromkeys(filter(None, special.split(",")))}
    )
    stand_ins["transformers"] = SimpleNamespace(BertTokenizerFast=tokenizer, **unused)
    assert transformers.BertTokenizerFast
    real = {name: sys.modules[name] for name in stand_ins if name in sys.modules}
    sys.modules.update(stand_ins)
    program = load(Path(replaced, "dialogue_preprocess.py.txt"))
    for name in stand_ins:
        del sys.modules[name]
    sys.modules.update(real)
    program.preprocess()


if __name__ == "__main__":
    os.environ["USE_TORCH"] = "0"
    _run_dialogue(sys.argv.pop(1), sys.argv.pop(1))
