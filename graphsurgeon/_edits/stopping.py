"""Ending a call once it has passed some sites."""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import Any

from graphsurgeon._edits.editor import Editor
from graphsurgeon._edits.rules import Rule
from graphsurgeon._errors import is_user_code
from graphsurgeon._tape.names import ModuleNames


class Done(BaseException):
    """The user's `except Exception` must not catch it."""


class Doubts:
    """The running functions that may reach a site again, by the look of their code. The call runs on until they end."""

    def __init__(self, names: ModuleNames) -> None:
        self._names = names
        self._frames: list[FrameType] = []

    def add(self, rule: Rule) -> None:
        """The call is at the rule's site now."""
        if rule.call is not None or rule.role in ("arguments", "result", "node"):
            return
        frames, frame = [], sys._getframe()
        while frame.f_code is not Editor._call.__code__ and frame.f_back is not None:
            frames.append(frame)
            frame = frame.f_back
        paths = [path for path, module in self._names.modules.items() if module is rule.owner]
        if rule.role == "op" or len(paths) > 1:
            self._frames.append(frame)
            return
        frames = [frame for frame in frames if is_user_code(frame.f_code) or frame.f_code.co_name == "forward"]
        words = {*(paths[0].split(".") if paths else [rule.owner]), *(frame.f_code.co_name for frame in frames)}
        for frame in frames:
            mentions, loops = _outline(frame.f_code)
            around = [loop for loop in loops if frame.f_lasti in loop]
            offsets = [mentions.get(word, ()) for word in words]
            if (around and not paths) or any(
                len(o) > 1 or (o and any(o[0] in loop for loop in around)) for o in offsets
            ):
                self._frames.append(frame)

    def remain(self) -> bool:
        frame: Any = sys._getframe() if self._frames else None
        while frame is not None and frame not in self._frames:
            frame = frame.f_back
        return frame is not None

    def clear(self) -> None:
        """Frames would keep the call's tensors alive."""
        self._frames.clear()


@functools.lru_cache(maxsize=1024)
def _outline(code: CodeType) -> tuple[dict[str, list[int]], list[range]]:
    """Where the code loads each name, and its loops."""
    mentions: dict[str, list[int]] = {}
    loops = []
    for instruction in dis.get_instructions(code):
        if (
            instruction.opname.startswith("LOAD_")
            and "FAST" not in instruction.opname
            and isinstance(instruction.argval, str)
        ):
            mentions.setdefault(instruction.argval, []).append(instruction.offset)
        elif "BACKWARD" in instruction.opname:
            loops.append(range(instruction.argval, instruction.offset))
    return mentions, loops
