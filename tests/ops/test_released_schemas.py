"""Users' files hold our operators, so a signature that was released never changes. Add a line for each new one."""

from pathlib import Path

from ort_ops.ir.table import OPERATORS


def signature(operator):
    def listed(ports):
        return ", ".join(f"{port.name}{'?' * port.optional}: {'|'.join(port.types)}" for port in ports)

    return f"{operator.domain} {operator.name}({listed(operator.inputs)}) -> {listed(operator.outputs)} {dict(operator.attributes)}"


def test_no_signature_has_changed():
    released = Path(__file__).with_name("released_schemas.txt").read_text().splitlines()
    assert sorted(map(signature, OPERATORS.values())) == sorted(released)
