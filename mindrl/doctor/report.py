"""What the doctor has found: a table on the console, and a file for a bug report."""

import math
import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from mindrl.config.loading import recipe_yaml
from mindrl.config.schema import Recipe
from mindrl.config.secrets import Secrets
from mindrl.doctor import packages
from mindrl.doctor.comparison import ModuleErrors
from mindrl.errors import InputError, Stopped
from patches import Device
from patches.selftest.finding import Finding

# The kinds of error, in the order of the table's columns.
_KINDS = ("forward", "backward", "weights", "routes")
# The same, in the order in which a fault is looked for.
_WORDS = {
    "forward": "in the forward pass",
    "routes": "in its choice of experts",
    "backward": "in the backward pass",
    "weights": "in its weights' gradients",
}
# The variables that change what a device or an engine computes.
_VARIABLES = ("ASCEND_", "HCCL_", "TASK_QUEUE", "PYTORCH_", "CUDA_", "NCCL_", "NVIDIA_TF32", "VLLM_", "SGLANG_")


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  " + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    ]


def first_wrong(modules: list[ModuleErrors]) -> ModuleErrors | None:
    """The module to blame, if any: the first that is wrong in the forward pass, or else in a later kind of error."""
    for kind in _WORDS:
        for row in modules:
            if kind in row.wrong:
                return row
    return None


def first_not_finite(modules: list[ModuleErrors]) -> str | None:
    """The module and the pass in which the device's numbers first stop being finite, in words; or None."""
    for kind, rows in (("forward", modules), ("backward", modules[::-1]), ("weights", modules)):
        for row in rows:
            if kind in row.errors and not math.isfinite(row.errors[kind].found):
                return f"{row.module}, {_WORDS[kind]}"
    return None


def described(row: ModuleErrors, dtype: str) -> str:
    """A sentence that says how the first wrong module differs from float32, and by how much."""
    kind = next(kind for kind in _WORDS if kind in row.wrong)
    error = row.errors[kind]
    return (
        f"{row.module} is the first module that differs from float32, {_WORDS[kind]}: "
        f"by {error.found:.1e}, where {dtype}'s rounding allows {error.allowed:.1e}"
    )


@dataclass
class Report:
    """The findings about one recipe on one device, gathered as the checks go."""

    recipe: Recipe
    device: Device
    summary: str = ""
    findings: list[Finding] = field(default_factory=list)
    modules: list[ModuleErrors] = field(default_factory=list)
    # Each fault's cause, with the way round it.
    diagnoses: list[str] = field(default_factory=list)
    untested: list[str] = field(default_factory=list)
    # For the file alone.
    tracebacks: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        """Whether no check has failed, and no module is wrong."""
        return not first_wrong(self.modules) and all(finding.status != "FAIL" for finding in self.findings)

    def add(self, name: str, is_right: bool, detail: str) -> None:
        """Add the result of the check `name`."""
        self.findings.append(Finding(name, "ok" if is_right else "FAIL", detail))

    def add_modules(self, modules: list[ModuleErrors]) -> None:
        """Take the table of the comparison with CPU. Numbers that are not finite on both sides fail a check too."""
        self.modules = modules
        if not first_wrong(modules) and (where := first_not_finite(modules)):
            self.add("finite numbers", False, f"first lost in {where}")
            self.diagnoses.append(f"Numbers stop being finite in {where}, on CPU too: its weights are the likely cause")

    @contextmanager
    def checking(self, name: str, tries_the_recipe: bool = False) -> Iterator[None]:
        """Turn an error in the block into a failure of the check `name`, so that the other checks go on.

        A request to stop is raised still. So is an InputError if `tries_the_recipe`, since the recipe is then at fault.
        """
        try:
            yield
        except Exception as error:  # on one device, the rank is this process
            if isinstance(error, Stopped) or (tries_the_recipe and isinstance(error, InputError)):
                raise
            self.add(name, False, "it stopped with an error")
            self.diagnoses.append(f"An error stopped {name}: {error}")
            self.tracebacks += [traceback.format_exc(), getattr(error, "details", "")]

    def _module_table(self) -> list[str]:
        kinds = [kind for kind in _KINDS if any(kind in row.errors for row in self.modules)]
        rows = [["", "error against float32 on CPU (allowed)", *kinds]]
        for row in self.modules:
            cells = ["{:.1e} ({:.1e})".format(*row.errors[kind]) if kind in row.errors else "" for kind in kinds]
            marked = [f"{cell} !" if kind in row.wrong else cell for kind, cell in zip(kinds, cells, strict=True)]
            rows.append(["FAIL" if row.wrong else "ok", row.module, *marked])
        return _aligned(rows)

    def text(self) -> str:
        """The report as the console shows it, with secrets hidden."""
        lines = [self.summary, *_aligned([[one.status, one.name, one.detail] for one in self.findings])]
        if self.modules:
            lines += ["", *self._module_table()]
        lines += ["", "Not tested", *(f"  - {item}" for item in dict.fromkeys(self.untested))]
        lines += ["", "All that was tested is right." if self.passed else "Faults"]
        return Secrets(self.recipe).hidden("\n".join(lines + [f"  - {item}" for item in self.diagnoses]))

    def write(self, path: Path, cut: Recipe, model_config: str) -> None:
        """Write the file for a bug report: the findings, the machine, both recipes and the cut model's config.

        It holds no weights, prompts or responses.
        """
        machine = [packages.interpreter(), *(f"{name} {version}" for name, version in packages.installed().items())]
        machine += [
            f"{self.device.name} {index}: {self.device.describe(index)}" for index in range(self.device.count())
        ]
        machine += [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)]
        sections = {
            "Findings": self.text(),
            "Errors": "\n".join(self.tracebacks),
            "Machine": "\n".join(machine),
            "The recipe, apart from defaults": recipe_yaml(self.recipe, whole=False),
            "The recipe as it was cut": recipe_yaml(cut, whole=False),
            "The model as it was cut": model_config,
        }
        text = "".join(f"===== {title}\n{body.strip()}\n\n" for title, body in sections.items() if body)
        path.write_text(Secrets(self.recipe).hidden(text), encoding="utf-8")
