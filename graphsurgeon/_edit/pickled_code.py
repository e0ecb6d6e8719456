"""A function's code as a pickle holds it. Bytecode means something else to each minor release of Python."""

import dis
import marshal
import re
import sys
from importlib.util import MAGIC_NUMBER
from types import CodeType

from graphsurgeon._base.errors import GraphSurgeonError, Source, user_line

# The bytecode's magic number, the release of Python, where the function is, and its code. Older pickles have bare code.
StoredCode = tuple[bytes, str, str, bytes] | bytes

_PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
# How `marshal` starts each code object: a tag, four counts, the flags, and the tag and length of the instructions.
_HEADER = re.compile(rb"[c\xe3](?:..\0\0){4}....[s\xf3](....)", re.DOTALL)
_LOOPS_OF_3_11 = frozenset(("POP_JUMP_BACKWARD_IF_NONE", "POP_JUMP_BACKWARD_IF_NOT_NONE"))


def dump_code(code: CodeType) -> StoredCode:
    return MAGIC_NUMBER, _PYTHON, str(Source(code.co_filename, code.co_firstlineno)), marshal.dumps(code)


def load_code(stored: StoredCode) -> CodeType:
    """The check comes first, as even loading the code of another Python can crash this one."""
    if isinstance(stored, bytes):
        data, fits, writer, what = stored, _is_this_pythons(stored), "another Python", "a lambda or a closure"
    else:
        magic, writer, source, data = stored
        fits, what = magic == MAGIC_NUMBER, f"the function at {source}"
    if not fits:
        raise GraphSurgeonError(
            f"Cannot load the pickle at {user_line()}: it holds {what} as bytecode of {writer}, and this is {_PYTHON}. "
            "Load it under the Python that wrote it and save its `state_dict()`. Then build the module again here, and "
            "load that."
        )
    return marshal.loads(data)


def _is_this_pythons(data: bytes) -> bool:
    found = list(_HEADER.finditer(data))
    bodies = (data[each.end() : each.end() + int.from_bytes(each[1], "little")] for each in found)
    return bool(found) and found[0].start() == 0 and all(_is_well_formed(body[::2]) for body in bodies)


def _is_well_formed(opcodes: bytes) -> bool:
    """Each Python since 3.12 numbers `RESUME` in its own way, and 3.11 has other caches after calls and look-ups."""
    names = {number: name for name, number in dis.opmap.items()}
    caches = vars(dis)["_inline_cache_entries"]  # By number, and from Python 3.13 by name.
    for step in re.finditer(rb"([^\0])(\0*)", opcodes):
        number = step[1][0]
        if number not in names:
            return False
        if len(step[2]) != (caches.get(names[number], 0) if isinstance(caches, dict) else caches[number]):
            return False
    used = {names[number] for number in opcodes}
    # 3.12 gave the numbers of these two loops to other instructions. A true loop has some way to move on.
    is_false_loop = used & _LOOPS_OF_3_11 and used.isdisjoint(("CALL", "LOAD_ATTR", "BINARY_SUBSCR", "FOR_ITER"))
    return "RESUME" in used and not is_false_loop
