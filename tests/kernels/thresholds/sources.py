"""Reads the kernels' constants from their source, so that the tested shapes follow when one is tuned."""

import functools
import re
from pathlib import Path

KERNELS = Path(__file__).parents[3] / "kernels"
READ = set()  # the file and the name of each constant that a table has asked for


@functools.cache
def texts():
    files = (path for path in KERNELS.rglob("*") if path.suffix in (".h", ".cc", ".cuh", ".cu"))
    return {path.relative_to(KERNELS).as_posix(): path.read_text() for path in files}


def numbers():
    """The file and the name of each constant that is defined by whole numbers alone."""
    return {
        (file, name)
        for file, text in texts().items()
        for statement in re.findall(r"(?<!if )constexpr [^;{]*;", text)
        for name in re.findall(r"\b(k[A-Z]\w*) = (?:[\d'()<*/ ]|sizeof\(\w\))+[,;]", statement)
    }


class Source:
    """One file's constants, as attributes, for elements of this many bytes."""

    def __init__(self, file, element_bytes):
        self.file, self.element_bytes = file, element_bytes

    def __getattr__(self, name):
        definition = re.search(rf"\b{name} = ([^,;]+)", texts()[self.file])
        assert definition, (
            f"kernels/{self.file} no longer defines {name}. Update the tables in tests/kernels/thresholds."
        )
        READ.add((self.file, name))
        formula = re.sub(r"(?:cpu::)?(k[A-Z]\w*)", lambda match: str(self._visible(match[1])), definition[1])
        formula = formula.replace("sizeof(T)", str(self.element_bytes)).replace("/", "//")
        return int(eval(formula.replace("sizeof(A)", str(max(self.element_bytes, 4))), {}))

    def after(self, text):
        """The number that follows this text, for a threshold that has no name."""
        found = re.findall(re.escape(text) + r"(\d+)", texts()[self.file])
        assert len(found) == 1, f"kernels/{self.file} has '{text}' {len(found)} times. Update tests/kernels/thresholds."
        return int(found[0])

    def _visible(self, name):
        files = [
            self.file,
            *sorted(
                file
                for file in texts()
                if file.startswith("primitives/") and "tf32x3" not in file and "/channel_" not in file
            ),
        ]
        return getattr(Source(next(file for file in files if f"{name} = " in texts()[file]), self.element_bytes), name)
