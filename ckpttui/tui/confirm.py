"""The dialog before every action: who, how much, how long, and what the checks found."""

from msgspec.structs import replace
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input

from ckpttui.control.device_map import compatible
from ckpttui.control.plan import make_plan
from ckpttui.control.runner import may_wait
from ckpttui.measure.estimate import plan_seconds
from ckpttui.model import Goal, Gpu, Snapshot, Step
from ckpttui.model.events import MAX_NOTE_LENGTH, Plan, Request, Verdict
from ckpttui.monitor.snapshots import Monitor
from ckpttui.support import text
from ckpttui.tui import paint
from ckpttui.tui.base import Painted, in_background, in_order, palette_of

_MEMBERS_LISTED = 6
_DIALOG_ROOM = 74
_TAKE_A_NOTE = (Goal.FREEZE, Goal.SWAP, Goal.CHECKPOINT)


class ActionDialog(ModalScreen[Request | None]):
    AUTO_FOCUS = "VerticalScroll"
    BINDINGS = in_order(
        ("enter", "confirm"),
        ("escape", "cancel"),
        ("u", "switch('guard')"),
        ("b", "switch('boost')"),
        ("k", "switch('keep_image')"),
        ("x", "switch('trace')"),
        ("t", "switch('tree')"),
        ("w", "switch('wait')"),
        ("!", "switch('force')"),
        ("g", "next_gpu"),
        ("o", "next_partner"),
        ("n", "note"),
    )

    def __init__(self, requests: list[Request], monitor: Monitor, simulated: bool) -> None:
        """For a swap, there is a request for each possible partner."""
        super().__init__()
        self.request, self._pairings = requests[0], [each.pids for each in requests]
        self.plan: Plan | None = None
        self._snapshot: Snapshot | None = None
        self._monitor, self._simulated = monitor, simulated
        self._checking = self._confirm_when_clear = False

    def compose(self) -> ComposeResult:
        with VerticalScroll(classes="dialog"):
            yield Painted(id="plan")
            yield Input(
                placeholder="Why? Other operators will see this.", max_length=MAX_NOTE_LENGTH
            )
            yield Painted(classes="keys")

    def on_mount(self) -> None:
        self.query_one(Input).display = False
        self._check()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action == "cancel" or not isinstance(self.focused, Input)

    def action_cancel(self) -> None:
        if self.query_one(Input).display:
            self._close_note()
        else:
            self.dismiss(None)

    def action_confirm(self) -> None:
        if self._checking:
            self._confirm_when_clear = True
        elif self.plan and (not self.plan.refusals or may_wait(self.request, self.plan)):
            members = tuple(member.id for member in self.plan.members)
            self.dismiss(replace(self.request, seen=(*self.request.seen, *members)))

    def action_switch(self, option: str) -> None:
        if option in self._switches():
            changed = replace(self.request, **{option: not getattr(self.request, option)})
            self.request = replace(changed, keep_image=changed.keep_image and changed.boost)
            self._check()

    def action_next_partner(self) -> None:
        at = self._pairings.index(self.request.pids) + 1
        pids = self._pairings[at % len(self._pairings)]
        self.request = replace(self.request, pids=pids, device_map=())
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
        if self.request.goal in _TAKE_A_NOTE:
            field = self.query_one(Input)
            field.display = True
            self.set_focus(field)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.request = replace(self.request, note=event.value.strip() or None)
        self._close_note()

    def _close_note(self) -> None:
        self.query_one(Input).display = False
        self.set_focus(self.query_one(VerticalScroll))
        self._paint()

    def _check(self) -> None:
        request, monitor = self.request, self._monitor.sibling()
        self._checking, self._confirm_when_clear = True, False
        self._paint()
        in_background(
            self,
            lambda: monitor.snapshot(request.selection),
            lambda snapshot: self._checked(request, snapshot),
            lambda error: self.query_one("#plan", Painted).show(paint.line(error)),
        )

    def _checked(self, request: Request, snapshot: Snapshot) -> None:
        if request.selection != self.request.selection:
            return  # a later look is on its way
        self._checking, self._snapshot = False, snapshot
        self.plan = make_plan(self.request, snapshot)
        self._paint()
        # An Enter that came before the checks counts only if they found nothing to read.
        clear = all(check.verdict is Verdict.PASS for check in self.plan.checks)
        early, self._confirm_when_clear = self._confirm_when_clear, False
        if early and clear:
            self.action_confirm()

    def _taking(self, step: Step) -> bool:
        return bool(self.plan and any(move.step is step for move in self.plan.moves))

    def _switches(self) -> dict[str, tuple[str, str]]:
        request, refusals = self.request, self.plan.refusals if self.plan else ()
        copies = not request.goal.is_staging and request.goal not in (Goal.LOCK, Goal.UNLOCK)
        offered = {
            "guard": ("u", "guard", self._taking(Step.LOCK) or self._taking(Step.CHECKPOINT)),
            "boost": ("b", "boost", copies),
            "keep_image": ("k", "keep image", copies and request.boost),
            "trace": ("x", "trace", copies),
            "tree": ("t", "tree", True),
            "wait": ("w", "wait for room", self._taking(Step.RESTORE)),
            "force": ("!", "force", request.force or any(each.forceable for each in refusals)),
        }
        return {name: (key, label) for name, (key, label, applies) in offered.items() if applies}

    def _gpu_choices(self) -> list[Gpu]:
        """The GPU that a thaw would fill, then those that could take its place."""
        if not (self.plan and self._snapshot):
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

    def _paint(self) -> None:
        palette, request, plan = palette_of(self), self.request, self.plan
        refused = bool(plan and plan.refusals and not may_wait(request, plan))
        box = self.query_one(VerticalScroll)
        badge = [paint.badge("SIMULATED", palette.locked)] * self._simulated
        box.border_title = paint.line(*badge, request.goal.capitalize())
        box.set_class(refused, "refused")
        lines = (
            self._plan_lines(plan, self._snapshot)
            if plan and self._snapshot
            else [Text("Checking…")]
        )
        self.query_one("#plan", Painted).show(paint.block([*lines, ""]))

        options = [
            (key, f"{label}: {'ON' if getattr(request, name) else 'off'}")
            for name, (key, label) in self._switches().items()
        ]
        options += [("n", "note")] * (request.goal in _TAKE_A_NOTE)
        options += [("g", "another GPU")] * bool(self._gpu_choices())
        options += [("o", "another partner")] * (len(self._pairings) > 1)
        final = [("Enter", request.goal.value)] * (not refused) + [("Esc", "cancel")]
        lines = [paint.hints(options[:4], palette), paint.hints(options[4:], palette)]
        if sum(each.cell_len for each in lines) <= _DIALOG_ROOM:
            lines = [paint.hints(options, palette)]
        self.query_one(".keys", Painted).show(paint.block([*lines, paint.hints(final, palette)]))

    def _plan_lines(self, plan: Plan, snapshot: Snapshot) -> list[Text]:
        palette = palette_of(self)
        lines = []
        for member in plan.members[:_MEMBERS_LISTED]:
            steps = ", ".join(move.step for move in plan.moves if move.pid == member.pid)
            size = "about " * member.image_is_estimate + text.size(member.image_bytes)
            lines.append(
                paint.line(
                    (f"{member.pid} ", "bold"), f"{member.user}  {text.clip(member.command, 50)}"
                )
            )
            lines.append(
                paint.line(
                    (f"  {size}, now {member.state or 'unknown'}", palette.muted),
                    f" → {steps}" * bool(steps),
                )
            )
        if more := plan.members[_MEMBERS_LISTED:]:
            lines.append(paint.line(f"and {len(more)} more"))
        if seconds := plan_seconds(plan, snapshot, self.request.boost):
            lines.append(paint.line("Takes about ", (f"{seconds:.1f} s", "bold")))
        elif not plan.moves and not plan.refusals and not self.request.goal.is_staging:
            lines.append(paint.line("There is nothing to do."))
        if self.request.note:
            lines.append(paint.line(("Note: ", palette.muted), self.request.note))
        signs = {
            Verdict.PASS: ("✓ ", palette.running),
            Verdict.WARN: ("! ", f"bold {palette.locked}"),
            Verdict.REFUSE: ("✗ Refused: ", f"bold {palette.danger}"),
        }
        checks = [paint.line(signs[check.verdict], check.text) for check in plan.checks]
        return [*lines, *[Text()] * bool(checks), *checks]
