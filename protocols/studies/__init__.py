"""Studies: declarative sweeps. Ours are the YAML files beside this one."""

from pathlib import Path

FILES = {file.stem: file for file in sorted(Path(__file__).parent.glob("[!.]*.yaml"))}
