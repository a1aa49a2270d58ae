"""The dialog before every action: who, how much, how long, and what the checks found."""

from collections.abc import Sequence

from msgspec.structs import replace
from rich.text import Text
from textual.containers import VerticalScroll

from ckpttui.control.checks.device_map import compatible
from ckpttui.control.checks.guarding import GUARD
from ckpttui.control.plan import make_plan
from ckpttui.control.runner import may_wait
from ckpttui.control.saving.plan import plan_save_or_load
from ckpttui.model import Goal, Gpu, Snapshot, Step
from ckpttui.model.events import MAX_NOTE_LENGTH, Plan, Request, Verdict
from ckpttui.monitor.snapshots import Monitor
from ckpttui.settings.config import positive_seconds
from ckpttui.support import text
from ckpttui.tui import paint, plan_text
from ckpttui.tui.advice import Proposal
from ckpttui.tui.base import Painted, in_background, in_order, palette_of
from ckpttui.tui.screens.form import Form, Hints
from ckpttui.tui.widgets.field import directory_named

_DIALOG_ROOM = 74
_MAKE_AN_IMAGE = (Goal.FREEZE, Goal.SWAP, Goal.CHECKPOINT)
_TAKE_A_NOTE = (*_MAKE_AN_IMAGE, Goal.PARK)


class ActionDialog(Form[Request]):
    BINDINGS = in_order(
        ("u", "switch('guard')"),
        ("b", "switch('boost')"),
        ("k", "switch('keep_image')"),
        ("z", "switch('park')"),
        ("x", "switch('trace')"),
        ("t", "switch('tree')"),
        ("s", "switch('stop')"),
        ("w", "wait_or_wake"),
        ("l", "load_asleep"),
        ("a", "thaw_after"),
        ("!", "switch('force')"),
        ("g", "next_gpu"),
        ("o", "next_partner"),
        ("n", "note"),
        ("d", "disk(False)"),
        ("D", "disk(True)"),
    )

    def __init__(
        self, proposals: Sequence[Proposal], monitor: Monitor, on_screen: Snapshot
    ) -> None:
        """For a swap, there is a proposal for each possible partner, and perhaps a plain thaw.

        `on_screen` knows who is busy, which the dialog's own single look cannot tell.
        """
        super().__init__("", on_screen.simulated)
        self.request, self._proposals, self._proposed = proposals[0].request, proposals, 0
        self.plan: Plan | None = None
        self._snapshot: Snapshot | None = None
        self._monitor, self._on_screen = monitor, on_screen
        self._checking = self._confirm_when_clear = False

    def on_mount(self) -> None:
        self._check()

    def action_confirm(self) -> None:
        if self._checking:
            self._confirm_when_clear = True
        elif self.plan and (not self.plan.refusals or may_wait(self.request, self.plan)):
            # The members of a load do not exist yet.
            members = (x.id for x in self.plan.members if self.request.goal is not Goal.LOAD)
            self.dismiss(replace(self.request, seen=(*self.request.seen, *members)))

    def action_wait_or_wake(self) -> None:
        self.action_switch("wake" if self._is_a_freeze_or_park else "wait")

    def action_load_asleep(self) -> None:
        if self.request.goal is Goal.LOAD:
            self.action_switch("wake")

    @property
    def _is_a_freeze_or_park(self) -> bool:
        return self.request.sets_wake_rule and self.request.goal is not Goal.LOAD

    def action_switch(self, option: str) -> None:
        if option in self._switches():
            changed = replace(self.request, **{option: not getattr(self.request, option)})
            self.request = replace(changed, keep_image=changed.keep_image and changed.boost)
            self._check()

    def action_next_partner(self) -> None:
        if len(self._proposals) > 1:
            self._proposed = (self._proposed + 1) % len(self._proposals)
            pair = self._proposals[self._proposed].request
            chosen = replace(self.request, goal=pair.goal, pids=pair.pids, seen=pair.seen)
            parks = chosen.park and pair.goal is Goal.SWAP
            to_disk = chosen.disk if pair.goal in _MAKE_AN_IMAGE else None
            self.request = replace(chosen, device_map=pair.device_map, disk=to_disk, park=parks)
            self._check()

    def action_next_gpu(self) -> None:
        if gpus := self._gpu_choices():
            maps = [((str(gpus[0].index), str(gpu.index)),) for gpu in gpus[1:]]
            choices: list[tuple[tuple[str, str], ...]] = [(), *maps]
            now = self.request.device_map
            at = choices.index(now) + 1 if now in choices else 0
            self.request = replace(self.request, device_map=choices[at % len(choices)])
            self._check()

    def action_note(self) -> None:
        def take(answer: str) -> None:
            self.request = replace(self.request, note=answer or None)

        if self.request.goal in _TAKE_A_NOTE:
            self.ask(
                "Why? Other operators will see this.", take, self.request.note, MAX_NOTE_LENGTH
            )

    def action_thaw_after(self) -> None:
        def take(answer: str) -> None:
            seconds = positive_seconds(answer) if answer else None
            self.request = replace(self.request, thaw_after=seconds)
            self._check()

        if self._is_a_freeze_or_park:
            self.ask("Thaw it after how long? Such as 30m; empty for never", take)

    def action_disk(self, ask: bool) -> None:
        def take(answer: str) -> None:
            self.request = replace(self.request, disk=directory_named(answer) if answer else None)
            self._check()

        if not self._may_go_to_disk():
            return
        request = self.request
        if ask or not (request.disk or request.spill):
            self.ask("The directory for the image", take, request.disk or request.spill)
        else:
            self.request = replace(request, disk=None if request.disk else request.spill)
            self._check()

    def _may_go_to_disk(self) -> bool:
        return self.request.goal in _MAKE_AN_IMAGE and not self.request.park

    def _check(self) -> None:
        request, monitor = self.request, self._monitor.sibling()
        self._checking, self._confirm_when_clear = True, False
        self.redraw()

        def make_plan_now() -> tuple[Snapshot, Plan]:
            snapshot = monitor.snapshot(request.selection)
            plan = (plan_save_or_load if request.saved_in else make_plan)(request, snapshot)
            return snapshot, plan

        in_background(
            self,
            make_plan_now,
            lambda found: self._checked(request, *found),
            lambda error: self.query_one("#body", Painted).show(paint.line(error)),
        )

    def _checked(self, request: Request, snapshot: Snapshot, plan: Plan) -> None:
        if replace(request, note=self.request.note) != self.request:
            return  # a later look is on its way
        self._checking, self._snapshot, self.plan = False, snapshot, plan
        self.redraw()
        # An Enter that came before the checks counts only if they found nothing to read.
        clear = all(check.verdict is Verdict.PASS for check in self.plan.checks)
        clear &= not any(
            plan_text.load_on(x, self.plan, self._on_screen) for x in self.plan.members
        )
        clear &= not request.device_map  # nobody has yet seen that another GPU is proposed
        early, self._confirm_when_clear = self._confirm_when_clear, False
        if early and clear:
            self.action_confirm()

    def _taking(self, step: Step) -> bool:
        return bool(self.plan and any(move.step is step for move in self.plan.moves))

    def _switches(self) -> dict[str, tuple[str, str]]:
        request, refusals = self.request, self.plan.refusals if self.plan else ()
        copies = not request.goal.is_staging and request.goal not in (Goal.LOCK, Goal.UNLOCK)
        copies &= request.goal is not Goal.PARK
        fills = self._taking(Step.RESTORE) or self._taking(Step.UNPARK)
        may_park = request.goal in (Goal.SWAP, Goal.PREPARE) and not request.disk
        takes_steps = copies or request.goal in (Goal.LOCK, Goal.UNLOCK)
        is_load = request.goal is Goal.LOAD
        offered = {
            "guard": ("u", "guard", self._taking(Step.LOCK) or self._taking(Step.CHECKPOINT)),
            "boost": ("b", "boost", copies),
            "keep_image": ("k", "keep image", copies and request.boost and not is_load),
            "park": ("z", "park" if request.goal is Goal.SWAP else "for a park", may_park),
            "trace": ("x", "trace", takes_steps and not is_load),
            "tree": ("t", "tree", not request.saved_in),
            "stop": ("s", "end it afterwards", request.goal is Goal.SAVE),
            "wait": (
                "w",
                "wait for room",
                fills and request.goal is not Goal.SAVE,
            ),
            "wake": ("l", "asleep until it has work", True)
            if is_load
            else ("w", "wake on work", request.sets_wake_rule),
            "force": ("!", "force", request.force or any(each.forceable for each in refusals)),
        }
        return {name: (key, label) for name, (key, label, applies) in offered.items() if applies}

    def _gpu_choices(self) -> list[Gpu]:
        """The GPU that a thaw would fill, then those that could take its place."""
        if not (self.plan and self._snapshot) or self.request.goal is Goal.SAVE:
            return []
        returning = {move.pid for move in self.plan.moves if move.step is Step.RESTORE}
        uuids = {
            uuid for each in self.plan.members if each.pid in returning for uuid in each.gpu_uuids
        }
        home = self._snapshot.gpu(uuids.pop()) if len(uuids) == 1 else None
        others = [
            gpu for gpu in self._snapshot.gpus if home and gpu != home and compatible(home, gpu)
        ]
        return [home, *others] if home and others else []

    @property
    def _is_refused(self) -> bool:
        return bool(self.plan and self.plan.refusals and not may_wait(self.request, self.plan))

    def redraw(self) -> None:
        self.heading = self.request.goal.capitalize()
        self.query_one(VerticalScroll).set_class(self._is_refused, "refused")
        super().redraw()

    def content(self) -> tuple[list[Text], list[Hints]]:
        return self._about_plan(), self._keys()

    def _about_plan(self) -> list[Text]:
        palette, request, plan = palette_of(self), self.request, self.plan
        lines = [Text("Checking…")]
        if plan and self._snapshot:
            lines = plan_text.describe(request, plan, self._snapshot, self._on_screen, palette)
        proposal = self._proposals[self._proposed]
        is_as_proposed = (
            not proposal.request.device_map or proposal.request.device_map == request.device_map
        )
        if (why := proposal.why) and is_as_proposed:
            total = len(self._proposals)
            count = f"Proposal {self._proposed + 1} of {total}: " if total > 1 else ""
            lines[:0] = [paint.line((count, palette.accent), f"{why}."), Text()]
        return lines

    def _keys(self) -> list[Hints]:
        request, plan = self.request, self.plan
        options = [
            (key, f"{label}: {'ON' if getattr(request, name) else 'off'}")
            for name, (key, label) in self._switches().items()
        ]
        if self._is_a_freeze_or_park:
            after = text.age(request.thaw_after) if request.thaw_after else "off"
            options.append(("a", f"thaw after: {after}"))
        if self._may_go_to_disk():
            options.append(("d", f"to disk: {'ON' if request.disk else 'off'}"))
            if request.disk:
                options.append(("D", "another directory"))
        if request.goal in _TAKE_A_NOTE:
            options.append(("n", "note"))
        if self._gpu_choices():
            options.append(("g", "another GPU"))
        if len(self._proposals) > 1:
            options.append(("o", "next proposal"))
        final = [("Esc", "cancel")]
        if not self._is_refused:
            final.insert(0, ("Enter", request.goal.value))
        elif request.guard and plan and any(check.name == GUARD for check in plan.refusals):
            final.insert(0, ("u", "go without the guard"))
        rows: list[Hints] = [[]]
        for option in options:
            if paint.hints([*rows[-1], option], palette_of(self)).cell_len > _DIALOG_ROOM:
                rows.append([])
            rows[-1].append(option)
        return [*rows, final]
