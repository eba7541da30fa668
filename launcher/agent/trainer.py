"""One run of the trainer's command: its steps, the programs that its command starts, and how it really ended."""

import asyncio
import contextlib
import os
import re
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import psutil

from launcher.agent.programs import Programs, with_hook
from launcher.diagnosis import finish
from launcher.diagnosis.error_lines import ends_in_error
from launcher.diagnosis.exits import describe_exit
from launcher.diagnosis.finish import Program
from launcher.diagnosis.steps import Reading, StepReader
from launcher.errors import LaunchError
from launcher.files import write_generated
from launcher.log import logger
from launcher.process.output import Stream
from launcher.process.service import Processes, Service
from launcher.process.stopping import stop_gently
from launcher.process.tree import descendants
from launcher.protocol.messages import TrainerExit
from launcher.recipes import observed
from launcher.recipes.base import Recipe
from launcher.recipes.model import Command, Start
from launcher.recipes.observed import Observation
from launcher.tasks import in_thread, within

READ_PAUSE = 0.1
SAMPLE_BYTES = 8192
FIRST_SCAN_PAUSE, LONGEST_SCAN_PAUSE = 0.2, 5.0
# What may be only a helper is waited for as long as it uses this share of a core, or prints steps.
IDLE_SPAN, IDLE_SHARE = 2.0, 0.05
LAST_WORDS = 0.5
SAVE_NAME = re.compile(r"(ckpt|checkpoint|step|iter|epoch)[-_=]?\d+", re.IGNORECASE)

Observations = asyncio.Queue[tuple[Observation, asyncio.Event]]  # each with what its program waits for


class Trainer:
    def __init__(
        self, start: Start, step_pattern: str, observations: Observations, rank: int | None, *, is_dated: bool
    ) -> None:
        """`is_dated` says that the folder was learnt from a trainer, which may name another at each start."""
        self.rank, self.name = rank, "the trainer" if rank is None else f"rank {rank}"
        self.services: list[Service] = []  # the command, and then the follower of what it submitted to Ray
        self._start, self._is_dated = start, is_dated
        self._step_pattern, self._reader = step_pattern, StepReader(step_pattern)
        self._own_folder: Path | None = None  # of the first known trainer that is the job's
        self._is_aside = False  # the latest program saves elsewhere, so its steps say nothing of the resume
        self._read_up_to: dict[int, int] = {}
        self._programs = Programs(self._on_start, self._progress)
        self._observations: Observations = observations
        self._folders: dict[tuple[str, Path], asyncio.Event] = {}
        self._observes = self._is_first = False
        self._scanning: asyncio.Task[None] | None = None

    @property
    def streams(self) -> list[Stream]:
        return [stream for service in self.services for stream in service.streams]

    def start(
        self, processes: Processes, command: Command, env: Mapping[str, str], hook: Path, *, observes: bool
    ) -> None:
        ranks, env = command.ranks, with_hook(hook, env) | (self._programs.listen(hook) if command.hooked else {})
        label = f"[rank{self.rank}]: " if ranks and ranks.world_size > 1 else ""
        self.services.append(service := Service(processes, command.argv, env, label=label))
        self._observes, self._is_first = observes, not ranks or ranks.first == self.rank
        if observes and self._is_first:  # a node's ranks run the same programs
            self._scanning = asyncio.create_task(self._scan(service))

    def close(self) -> None:
        self._programs.close()
        if self._scanning:
            self._scanning.cancel()

    def reading(self) -> Reading:
        """A flood is only sampled: each stream holds its latest output, which has the latest step."""
        pieces = []
        for number, stream in enumerate(self.streams):
            chunks, is_whole, self._read_up_to[number] = stream.since(self._read_up_to.get(number, 0))
            if not is_whole:
                self._reader.skip(number)
                chunks = [(chunks[-1][0], b"".join(chunk for _, chunk in chunks)[-SAMPLE_BYTES:])]
            pieces += [(when, number, chunk) for when, chunk in chunks]
        for _, number, chunk in sorted(pieces, key=lambda piece: piece[0]):
            self._reader.feed(chunk.decode(errors="replace"), number)
        return replace(self._reader.reading, first=None) if self._is_aside else self._reader.reading

    async def _progress(self) -> object:
        saves = await in_thread(_saves_in, self._start.folder)
        return self.reading().step, saves

    async def ask_to_stop(self) -> None:
        service = self.services[0]
        if service.status is None:
            return await service.ask_to_stop()
        left = await in_thread(lambda: psutil.Process(service.supervisor).children())
        await asyncio.gather(*(in_thread(stop_gently, process) for process in left), return_exceptions=True)

    async def wait(self, *, wraps: bool) -> TrainerExit:
        service = self.services[0]
        status = await service.wait()
        if status or service.signalled or not self._observes:
            return await self._result(status, f"{self.name} {describe_exit(status)}", proven=True)
        if self._scanning:
            self._scanning.cancel()
        if crashed := await self._wait_for_what_is_left(service, wraps=wraps):
            assert crashed.status
            how = describe_exit(crashed.status) if crashed.status != 137 else "was killed"
            return await self._result(crashed.status, f"{self.name} {how}, though train_cmd exited 0", proven=True)
        programs = self._programs.all
        proven = (not wraps or finish.is_proven(programs)) and not finish.has_failed_child(programs)
        await service.flush(LAST_WORDS * (not proven))
        if not proven and any(ends_in_error(stream.tail()) for stream in service.streams):
            return await self._result(
                1, f"{self.name}'s output ends in an error, though train_cmd exited 0", proven=False
            )
        return await self._result(0, "", proven=proven)

    async def wait_for_python(self) -> None:
        """Until the programs that the command started have ended."""
        service = self.services[0]
        while True:
            await self._programs.scan(service.supervisor, service.orphans, is_left=True)
            if not any(one.is_python and one.ended is None for one in finish.candidates(self._programs.all)):
                return
            await asyncio.sleep(READ_PAUSE)

    async def _result(self, status: int, detail: str, *, proven: bool) -> TrainerExit:
        if not status:
            await self.services[-1].flush(LAST_WORDS)
        return TrainerExit(status, detail, proven)

    async def _wait_for_what_is_left(self, service: Service, *, wraps: bool) -> Program | None:
        told, activity = False, None
        await asyncio.sleep(0.05 * wraps)  # for what the shell has only just forked
        while True:
            await self._programs.scan(service.supervisor, service.orphans, is_left=wraps)
            # A Python program's leftovers are its own helpers, unless a recipe knows them.
            programs = [one for one in self._programs.all if wraps or (one.is_trainer and one.pid != service.pid)]
            left, certainty = finish.still_running(programs, now := time.monotonic())
            if certainty == "unsure" and left:
                before, activity = activity, (await in_thread(_cpu_seconds, left), self.reading().step)
                if before and activity[0] - before[0] < IDLE_SHARE * IDLE_SPAN and activity[1] == before[1]:
                    left = []
            if not left:
                await asyncio.sleep(0.05 * told)  # for the supervisor's word on the last of them
                await self._programs.scan(service.supervisor, service.orphans)
                return finish.crashed(programs, now)
            if not told and (told := certainty == "trainer"):
                logger.info(
                    "train_cmd has exited; waiting for what it left running: %s", shlex.join(left[0].argv)[:200]
                )
            self._programs.changed.clear()
            with contextlib.suppress(asyncio.TimeoutError):
                if certainty == "unsure":
                    await asyncio.sleep(IDLE_SPAN)
                else:
                    await within(1.0, self._programs.changed.wait())

    async def _scan(self, service: Service) -> None:
        pause = FIRST_SCAN_PAUSE
        while True:
            await asyncio.sleep(pause)
            pause = min(pause * 1.1, LONGEST_SCAN_PAUSE)
            await self._programs.scan(service.supervisor, service.orphans)

    async def _on_start(self, program: Program, cwd: Path, environ: Mapping[str, str], waits: bool) -> Sequence[str]:
        recipe = await in_thread(observed.recognise, program.argv, cwd, environ)
        if self._is_aside and not program.is_nested:
            self._is_aside, self._reader = False, StepReader(self._step_pattern)
        if not recipe:
            return program.argv
        program.is_trainer = bool(recipe.name)
        folder, is_first = self._start.folder, not self._folders
        is_ours = bool(folder) and await in_thread(self._is_ours, recipe, is_first)
        self._is_aside = bool(self._start.resume) and not is_ours
        if is_ours and recipe.name and not self._own_folder:
            self._own_folder = recipe.saves_to
        await self._report(recipe, folder if is_ours else recipe.saves_to, waits)
        try:
            return await in_thread(self._edit, program, recipe, waits) if is_ours else program.argv
        except (LaunchError, OSError) as error:
            logger.warning("%s cannot be told of the resume: %s", recipe.name or program.argv[0], error)
            return program.argv

    def _is_ours(self, recipe: Recipe, is_first: bool) -> bool:
        assert self._start.folder
        is_dated = self._is_dated and is_first and observed.is_dated_anew(recipe, self._start.folder)
        return is_dated or observed.is_the_jobs(recipe, self._start, self._own_folder)

    async def _report(self, recipe: Recipe, folder: Path | None, waits: bool) -> None:
        if not folder:
            return
        if (key := (recipe.name, folder)) not in self._folders:
            self._folders[key] = asyncio.Event()
            self._observations.put_nowait((await in_thread(Observation.of, recipe, folder), self._folders[key]))
        if waits:
            await self._folders[key].wait()

    def _edit(self, program: Program, recipe: Recipe, can_be_told: bool) -> Sequence[str]:
        edit = observed.edit_for(recipe, self._start)
        changes = "; ".join(edit.describe(program.argv))
        if changes and can_be_told:
            write_generated(edit.files, edit.links)
            if self._is_first:
                logger.info("starting %s %s", recipe.name or "the trainer", changes)
        elif changes and self._start.resume:
            logger.warning(
                "%s must be started %s, but the launcher cannot reach it; where a script sets PYTHONPATH, end that"
                " with :$PYTHONPATH, or install launch-cluster in the trainer's Python",
                recipe.name or "the trainer",
                changes,
            )
        return [*edit.apply(program.argv), *edit.append]


def _saves_in(folder: Path | None) -> set[str]:
    """By their names alone, since this is asked whenever a program starts or ends."""
    with contextlib.suppress(OSError):
        return {name for name in os.listdir(folder) if SAVE_NAME.search(name)} if folder else set()
    return set()


def _cpu_seconds(programs: Sequence[Program]) -> float:
    seconds = 0.0
    for program in programs:
        with contextlib.suppress(psutil.Error):
            processes = (psutil.Process(program.pid), *descendants(program.pid))
            seconds += sum(sum(process.cpu_times()[:2]) for process in processes)
    return seconds
