import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROTOS = Path("stateward/protos")


def stubs(root):
    return {file.name: file.read_text() for file in (root / PROTOS).glob("*_pb2*.py*")}


def test_the_stubs_are_what_the_proto_files_generate(tmp_path):
    sources = [str(file.relative_to(ROOT)) for file in (ROOT / PROTOS).glob("*.proto")]
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs, *sources]
    subprocess.run(command, cwd=ROOT, check=True)
    assert stubs(ROOT) == stubs(tmp_path), "run `make stubs`"
