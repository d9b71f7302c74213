"""The shape of the package: what imports what, and what an installed copy holds."""

import ast
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parent.parent
LEVELS = [
    {"errors"},
    {"schemes"},
    {"backends"},
    {"layers", "names"},
    {"formats", "recipe", "layouts", "reports"},
    {"config"},
    {"loader"},
    {"engines", "quantizer"},
    {"cli", "__init__", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LEVELS) for name in names}


def sources():
    for folder in ("schemes", "backends", "mixedq"):
        for file in (REPOSITORY / folder).rglob("*.py"):
            yield file.relative_to(REPOSITORY / "mixedq" if folder == "mixedq" else REPOSITORY), file


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def test_imports_point_one_way():
    upward = []
    for path, file in sources():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for first, second, *_ in (f"{prefix}{alias.name}.".split(".") for alias in node.names):
                    if first == "mixedq" and LEVEL.get(second, len(LEVELS) - 1) > LEVEL[Path(path.parts[0]).stem]:
                        upward.append(f"{path} imports {second}")
    assert not upward


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import mixedq.cli", "torch"),
        ("import mixedq; mixedq.MixedQConfig, mixedq.quantize, mixedq.report", "numba triton transformers vllm sglang"),
    ],
)
def test_importing_loads_nothing_heavy(code, absent):
    loaded = run(sys.executable, "-c", f"{code}; import sys; print(*sys.modules)").split()
    assert not set(absent.split()) & set(loaded)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, which must survive the links in the tree."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, REPOSITORY)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_under_one_name(wheel):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert {name for name in names if name.endswith(".py")} == {f"mixedq/{path.as_posix()}" for path, _ in sources()}
    assert {f"mixedq/{file.relative_to(REPOSITORY)}" for file in REPOSITORY.glob("backends/**/*.json")} <= names


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_an_installed_copy_answers(source, wheel, tmp_path):
    venv.create(tmp_path / "venv")
    python = tmp_path / "venv/bin/python"
    packages = Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
    target = wheel if source == "wheel" else f"git+{REPOSITORY.as_uri()}"
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", target, cwd=tmp_path)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    assert run(python, "-c", "import mixedq; print(mixedq.__file__)", cwd=tmp_path).startswith(str(packages))
    question = "HuggingFaceTB/SmolLM2-135M-Instruct", "What is the capital of France?"
    assert "Paris" in run(tmp_path / "venv/bin/mixedq", "run", *question, "--recipe", "W8A8", cwd=tmp_path)
