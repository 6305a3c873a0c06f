"""Turns plans into programs, and programs into CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from treadle.core.jobs import Job, current
from treadle.cuda import compiler
from treadle.cuda.driver import DEFAULT_SHARED_MEMORY, Command, Driver, Loaded
from treadle.cuda.faults import Check, Faults, HasFailed
from treadle.cuda.plan import Plan, Step
from treadle.engine import Launch, Operands, Program
from treadle.engine.planning import Address

_OPS_PER_MARK = 16
"""The host runs at most twice this many ops ahead of the device, so that a cancel is felt soon."""


@dataclass(frozen=True)
class Routine:
    """The `run` of every CUDA program. A graph takes its commands instead of calling it."""

    launcher: Launcher
    commands: Callable[[Operands], list[Command]]
    checks: Sequence[Check] = ()

    def __call__(self, operands: Operands, job: Job) -> None:
        launcher = self.launcher
        launcher.submit(partial(launcher.driver.launch, self.commands(operands)), self.checks)


class Launcher:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.faults = Faults(driver)
        self._loaded: dict[compiler.Variant, tuple[Loaded, int]] = {}
        self._submitted = 0
        self._mark = driver.mark()

    @property
    def kernels_loaded(self) -> int:
        return len(self._loaded)

    def program(self, plan: Plan) -> Program:
        steps = [_LoadedStep(self, step) for step in plan.steps]

        def commands(operands: Operands) -> list[Command]:
            return [step.command(operands) for step in steps]

        checks = [each for step in plan.steps for each in step.arguments if isinstance(each, Check)]
        return Program(Routine(self, commands, checks), plan.scratch_nbytes)

    def link(self, launches: Sequence[Launch]) -> Callable[[Job], None]:
        commands: list[Command] = []
        checks: dict[Check, None] = {}
        for _, (routine, _), operands in launches:
            current.job.checkpoint()
            assert isinstance(routine, Routine)
            commands += routine.commands(operands)
            checks |= dict.fromkeys(routine.checks)
        if not commands:
            return lambda job: None
        start = partial(self.driver.replay, self.driver.capture(commands))
        return lambda job: self.submit(start, list(checks))

    def submit(self, start: Callable[[], None], checks: Sequence[Check]) -> None:
        """Queue work. Work that checks indices is waited for, so that its own call raises."""
        if checks:
            self.faults.watch(start, checks)
            return
        start()
        if current.job.deferred_checks is not None:
            return
        self._submitted += 1
        if self._submitted % _OPS_PER_MARK == 0:
            earlier, self._mark = self._mark, self.driver.mark()
            self.driver.wait(earlier)

    def load(self, variant: compiler.Variant) -> tuple[Loaded, int]:
        """The kernel's function, and the shared memory that it needs."""
        if variant not in self._loaded:
            current.job.checkpoint()
            binary = compiler.build(variant, self.driver.gpu)
            function = self.driver.load(binary.cubin, binary.name)
            if binary.shared_memory > DEFAULT_SHARED_MEMORY:
                self.driver.allow_shared_memory(function, binary.shared_memory)
            self._loaded.setdefault(variant, (function, binary.shared_memory))
        return self._loaded[variant]


class _LoadedStep:
    """A step with everything filled in but its operands' addresses."""

    def __init__(self, launcher: Launcher, step: Step) -> None:
        self._launcher, self._step = launcher, step
        self._block = (compiler.WARP * step.variant.warps,)
        self._pointers = [(at, a) for at, a in enumerate(step.arguments) if isinstance(a, Address)]
        self._arguments: list[Any] = [
            np.uint64(launcher.faults.address(each))
            if isinstance(each, Check | HasFailed)
            else each
            for each in (*step.arguments, *compiler.HIDDEN_ARGUMENTS)
        ]
        self._when_aligned = launcher.load(step.variant)

    def command(self, operands: Operands) -> Command:
        arguments, variant = self._arguments.copy(), self._step.variant
        hints = list(variant.aligned)
        for at, pointer in self._pointers:
            address = operands[pointer.slot].address + pointer.offset
            arguments[at] = np.uint64(address)
            hints[at] &= address % 16 == 0  # A view can start anywhere.
        function, shared_memory = self._when_aligned
        if (aligned := tuple(hints)) != variant.aligned:
            function, shared_memory = self._launcher.load(variant._replace(aligned=aligned))
        return Command(function, self._step.grid, self._block, arguments, shared_memory)
