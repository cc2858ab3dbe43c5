"""Where a flow is defined, and telling a new release of its project from another project with a flow of that name."""

import contextlib
import functools
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, NamedTuple

_RELEASE_MARK: Final = re.compile(
    r"""^\d+$ | (?<![a-z0-9]) (
        v\d+(\.\d+)*\w* | \d+(\.\d+)+\w*                       # a version
        | \d{4}-?\d\d-?\d\d[\dtz:_.-]* | (?=[a-f]*\d)[0-9a-f]{7,}  # a time or a commit
        | (release|rel|r|build|deploy|version|rev)[-_]?\d+
        | old | new | current | previous | next | latest | blue | green
    ) (?![a-z0-9])""",
    re.VERBOSE,
)
_COMMON_PACKAGES: Final = frozenset(
    {"agent", "agents", "api", "app", "backend", "core", "flows", "lib", "my_agent", "scripts", "server", "src"}
)


class Project(NamedTuple):
    """What the nearest `pyproject.toml` above a file says."""

    name: str
    path: str
    """The file's path below the project's folder."""


@dataclass(frozen=True)
class Origin:
    """The place that defines a flow. Each execution records its flow's."""

    module: str
    file: Path | None
    project: Project | None

    @classmethod
    def of(cls, module: str, file: Path | None) -> "Origin":
        """The origin of a flow that is in this file now."""
        return cls(module, file, _project_of(file) if file and file.exists() else None)

    @classmethod
    def from_stored(cls, reference: dict[str, Any]) -> "Origin":
        """Format 1 recorded no project, so the file is asked if it is still there."""
        file = Path(reference["file"]) if reference["file"] else None
        if "project" not in reference:
            return cls.of(reference["module"], file)
        return cls(reference["module"], file, reference["project"] and Project(*reference["project"]))

    def stored(self) -> dict[str, Any]:
        """Its form in an execution's `reference`."""
        project = self.project and list(self.project)
        return {"module": self.module, "file": self.file and str(self.file), "project": project}

    @property
    def root(self) -> Path:
        """The folder that holds its top package, or the script."""
        return self.file.parents[package_depth(self.module, self.file)] if self.file else Path.cwd()

    @property
    def is_gone(self) -> bool:
        """Whether its file cannot be imported from where it was."""
        return self.file is None or not self.file.exists()

    def names_another_project(self, other: "Origin") -> bool:
        """Whether both say which project they are, and disagree."""
        return bool(self.project and other.project and self.project.name != other.project.name)

    def lives_on_in(self, other: "Origin", flow: str, store: str) -> bool:
        """Whether the flow in `other` is known to be this one, or a later release of it. In doubt it is not."""
        if self.names_another_project(other):
            return False
        if self.file is None or _lineage(self.root) == _lineage(other.root):
            return True
        if self.project and other.project and other.file:
            # One project may hold several programs, each with its own `main.py`.
            twin = other.file.parents[len(Path(other.project.path).parts) - 1] / self.project.path
            return twin == other.file or not mentions(twin, flow)
        package, dot, _ = self.module.partition(".")
        if dot and package not in _COMMON_PACKAGES and other.module == self.module:
            return self.is_gone or _is_installed(self.file) or bool(other.file and _is_installed(other.file))
        # Its folder was moved with the store inside, or the flow was moved within the folder.
        has_the_store = self.is_gone and other.root in Path(store).parents[:2]
        return has_the_store or (
            self.root.exists() and self.root in other.root.parents and not mentions(self.file, flow)
        )


def mentions(file: Path, flow: str) -> bool:
    """Whether the file may define this flow. Importing it to find out would run it."""
    try:
        text = file.read_text(errors="replace")
    except OSError:
        return False
    return {flow, "kitaru_adk"} <= set(re.findall(rf"{re.escape(flow)}\b|\w+", text))


def package_depth(module: str, file: Path) -> int:
    """How many packages the file is in."""
    return min(module.count(".") + (file.name == "__init__.py"), len(file.parents) - 1)


def _lineage(folder: Path) -> list[str]:
    """A folder's path without what tells one release from the next."""
    return [rest for part in folder.parts if (rest := _RELEASE_MARK.sub("", part.lower()).strip("-_.@+ "))]


def _is_installed(file: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


@functools.cache
def _project_of(file: Path) -> Project | None:
    if _is_installed(file):  # a pyproject.toml above it would be that of whoever made the environment
        return None
    for folder in file.parents:
        with contextlib.suppress(OSError, ValueError):
            match tomllib.loads((folder / "pyproject.toml").read_text("utf-8-sig")):
                case {"project": {"name": str(name)}} | {"tool": {"poetry": {"name": str(name)}}}:
                    return Project(re.sub(r"[-_.]+", "-", name).lower(), str(file.relative_to(folder)))
    return None
