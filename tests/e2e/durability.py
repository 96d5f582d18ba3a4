"""Finds missing syncs in a trace of system calls.

It assumes only POSIX guarantees: a file's contents are durable once the file is synced, and a
directory entry is durable once its directory is synced and that directory's own entry is durable.
"""

import re
from pathlib import Path

LOG_ENTRY = re.compile(r"_delta_log/\d+\.json$")


def read_trace(trace):
    lines = (line.split("\t") for line in trace.read_text().splitlines())
    return [(call, Path(path), Path(other)) for call, path, other in lines]


def read_record(path):
    """Returns the text of a record. Records are immutable, so it equals the published text."""
    is_record = path.suffix in (".json", ".seal") and path.exists()
    return path.read_text() if is_record else ""


def is_data_file(path):
    return path.suffix == ".parquet" and path.parent.name != "_delta_log"


def is_temporary_file(path):
    return re.search(r"(\.tmp|\.[0-9a-f]{16}\.\w+)$", path.name)


class DiskModel:
    """The files that the applied calls created, and their unsynced contents and entries."""

    def __init__(self):
        self.files = set()
        self.unsynced_bytes = set()
        self.unsynced_names = set()

    def apply(self, call, path, source):
        if call in ("create", "mkdir", "link", "rename"):
            self.unsynced_names.add(path)
        if call in ("create", "link", "rename"):
            self.files.add(path)
        if call in ("create", "write") or source in self.unsynced_bytes:
            self.unsynced_bytes.add(path)
        if call in ("unlink", "rename"):
            self.files.discard(source if call == "rename" else path)
        if call == "sync":
            self.unsynced_bytes.discard(path)
            self.unsynced_names = {name for name in self.unsynced_names if name.parent != path}

    def is_durable(self, path):
        names = {path, *path.parents}
        return path not in self.unsynced_bytes and not names & self.unsynced_names

    def list_referenced_files(self, record):
        """Yields the files that must be durable before `record` is published."""
        text = read_record(record)
        is_entry = LOG_ENTRY.search(str(record))
        # A table's copy is unreferenced until the fence, so its files may be synced in any order.
        if "store-cold" in record.parts:
            return
        for path in self.files - {record}:
            if is_temporary_file(path):
                continue
            directory_names = [directory.name for directory in path.parents]
            table = next((name for name in directory_names if name.startswith("t-")), None)
            if record.suffix == ".seal":
                is_referenced = is_data_file(path) and path.name in text
            elif record.name == "decision.json":
                is_referenced = path.suffix == ".seal" and record.parent in path.parents
            elif record.name == "outcome.json":
                is_referenced = LOG_ENTRY.search(str(path)) and record.parent.name in read_record(
                    path
                )
            elif is_entry and table == record.parents[1].name:
                is_referenced = is_data_file(path) and path.name in text
            elif is_entry and path.name == "decision.json":
                is_referenced = path.parent.name in text
            else:
                # A fence or a catalog record references a table's directory.
                can_reference_table = is_entry or "catalog" in record.parts
                is_referenced = (
                    can_reference_table and table and table in text and self.is_part_of_table(path)
                )
            if is_referenced:
                yield path

    def is_part_of_table(self, path):
        """Returns whether `path` is a log entry, or a data file that an entry references."""
        entries = [file for file in self.files if LOG_ENTRY.search(str(file))]
        return (
            path in entries
            or is_data_file(path)
            and any(path.name in read_record(e) for e in entries)
        )

    def list_acknowledged_files(self):
        """Yields the files that a response depends on. Leases, claims and progress may be lost."""
        for path in self.files:
            is_commit_record = path.suffix == ".seal" or path.name == "decision.json"
            if is_commit_record or self.is_part_of_table(path) or {"catalog"} & set(path.parts):
                if not is_temporary_file(path):
                    yield path


def find_hazards(calls):
    """Returns a message for each call after which power loss would violate durability."""
    disk = DiskModel()
    hazards = []
    for call, path, source in calls:
        required_files = []
        if call == "print":
            event = "a response is printed"
            required_files = disk.list_acknowledged_files()
        elif call in ("link", "rename"):
            event = f"{path} is published"
            required_files = disk.list_referenced_files(path)
            if source in disk.unsynced_bytes:
                hazards.append(f"{event} before its bytes are synced")
        elif call == "unlink" and is_data_file(path):
            watermarks = (file for file in disk.files if file.parent.name == "_tunnel_horizon")
            event = f"{path} is deleted"
            required_files = (file for file in watermarks if not is_temporary_file(file))
        hazards += [
            f"{event} before {file} is synced"
            for file in required_files
            if not disk.is_durable(file)
        ]
        disk.apply(call, path, source)
    return hazards
