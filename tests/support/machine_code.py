"""Checks a Hopper kernel's machine code for a known miscompile.

A matmul may take its left operand from registers. When that operand is computed before a loop, ptxas 12.8 can give its
registers to another matmul's operand inside the loop, and never restore them.
"""

import re
import subprocess
import tempfile


def inspect_cubin(tool, cubin, *flags):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([tool.path, *flags, file.name], text=True, stderr=subprocess.DEVNULL)


def parse(listing):
    """The instructions without their predicates, and each loop as the places of its first and last one."""
    instructions, labels, loops = [], {}, []
    for line in listing.splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(instructions)
        elif instruction := re.match(r"\s+/\*\w+\*/\s+(?:@\S+ )?(.*);", line):
            if (jump := re.match(r"BRA.*(\.L_x_\d+)", instruction[1])) and jump[1] in labels:
                loops.append((labels[jump[1]], len(instructions)))
            instructions.append(instruction[1])
    # A wait for a barrier is set apart behind the kernel's end, and jumps back from there.
    return instructions, [
        (first, last) for first, last in loops if "TRYWAIT" not in "".join(instructions[last - 2 : last])
    ]


def left_operand(instruction):
    found = re.match(r"HGMMA\S* R\d+, R(\d+)", instruction)
    return set(range(int(found[1]), int(found[1]) + 4)) if found else set()


def written(instruction):
    if not (found := re.match(r"(\S+) (?:PT?\d?, )?R(\d+)", instruction)):
        return set()
    name, first = found[1], int(found[2])
    if matmul := re.match(r"HGMMA\.64x(\d+)", name):
        count = int(matmul[1]) // 2
    elif re.search(r"\.128|LDSM.*\.4|HMMA", name):
        count = 4
    else:
        count = 2 if re.search(r"\.64|\.WIDE|LDSM.*\.2|CS2R", name) else 1
    return set(range(first, first + count))


def clobbered_operands(listing):
    """The registers that enter a loop as one matmul's operand, and end it as another's."""
    instructions, loops = parse(listing)
    clobbered = set()
    for first, last in loops:
        entering, changed, reused = set(), set(), set()
        for instruction in instructions[first:last]:
            entering |= left_operand(instruction) - changed
            reused = (reused | left_operand(instruction) & changed) - written(instruction)
            changed |= written(instruction)
        clobbered |= entering & reused
    return sorted(clobbered)
