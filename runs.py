"""The run folder: its files, its lock, and the refusal to mix two runs in it. docs/runs.md has the format."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from config import PATHS, Config, differences, flag
from files import UserError, check_format, file_name, read_json, say, write_json, write_whole

if TYPE_CHECKING:
    import torch

FORMAT = 1


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()

    @property
    def finished(self) -> bool:
        return self.has("results.json")

    def has(self, name: str) -> bool:
        return (self.path / name).exists()

    def read(self, name: str) -> dict[str, Any]:
        content = read_json(self.path / name)
        check_format(content.get("format") if isinstance(content, dict) else None, FORMAT, self.path / name)
        return content

    def write(self, name: str, content: dict[str, Any]) -> None:
        write_json(self.path / name, {"format": FORMAT} | content)

    def results(self) -> dict[str, Any]:
        if not self.finished:
            cause = "is unfinished; rerun the command that began it" if self.has("run.json") else "is not a run folder"
            raise UserError(f"{self.path} {cause}")
        return self.read("results.json")

    def load(self, name: str, device: "torch.device") -> dict[str, Any]:
        import torch  # reports read run folders without it

        try:
            content = torch.load(io.BytesIO((self.path / name).read_bytes()), device, weights_only=True)
        except (RuntimeError, EOFError, ValueError, pickle.UnpicklingError) as error:
            raise UserError(f"{self.path / name} is damaged; restore it, or train into another --out") from error
        check_format(content.get("format"), FORMAT, self.path / name)
        return content

    def save(self, name: str, content: dict[str, Any]) -> None:
        import torch

        buffer = io.BytesIO()
        torch.save({"format": FORMAT} | content, buffer)
        write_whole(self.path / name, buffer.getbuffer())

    def captions_file(self, after: str, task: str) -> Path:
        return self.path / "captions" / file_name(after) / f"{file_name(task)}.json"

    def other_settings(self, config: Config) -> dict[str, tuple[Any, Any]]:
        """Where the stored settings differ from `config`. Paths and the device may change between attempts."""
        stored = Config.from_saved(self.read("run.json")["config"])
        return {name: pair for name, pair in differences(stored, config).items() if name not in (*PATHS, "device")}

    def settings_for(self, config: Config) -> Config:
        """`config`, unless these same flags began the folder before their defaults were tuned."""
        untuned = config.untuned or config
        if untuned == config or not self.has("run.json") or self.other_settings(untuned):
            return config
        kept = ", ".join(f"{flag(name)} {was}" for name, (was, _) in differences(untuned, config).items())
        say(f"{self.path} keeps the settings that it began with: {kept}")
        return untuned

    def check(self, config: Config, data: dict[str, Any] | None = None) -> None:
        """Refuse a folder that holds anything but this very run. Data counts by content, not by path."""
        for name in ("data", "from_"):
            if getattr(config, name) and self.path.resolve().is_relative_to(getattr(config, name)):
                raise UserError(
                    f"{self.path} is, or lies inside, {flag(name)}, which is never written to; give another --out"
                )
        names = {file.name for file in self.path.glob("*")}
        if "run.json" not in names:
            if names - {"lock", "run.json.partial"}:
                raise UserError(f"{self.path} is not empty and is not a run folder; give another --out")
            return
        changed = [f"{flag(name)} {was} there, {now} here" for name, (was, now) in self.other_settings(config).items()]
        if data is not None:
            stored = self.read("run.json")["data"]
            changed += [f"other {name}" for name in data | stored if stored.get(name) != data.get(name)]
        if changed:
            raise UserError(f"{self.path} holds a different run ({'; '.join(changed)}); give another --out")

    @contextmanager
    def claimed(self, config: Config, data: dict[str, Any]) -> Iterator[None]:
        """Hold the folder for this run. The system drops the lock when the process dies."""
        self.check(config, data)
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with FileLock(self.path / "lock", timeout=0):
                self.check(config, data)
                if not self.has("run.json"):
                    self.write("run.json", {"config": config.saved(), "data": data})
                yield
        except Timeout as error:
            raise UserError(f"another process is writing {self.path}; wait for it, or give another --out") from error
