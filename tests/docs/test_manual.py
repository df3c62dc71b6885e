"""The manual's programs work as written, and its lists and paths match the project."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from commands import ROOT, Command, metrics, result

DOCS = ROOT / "docs"


def save_files(page):
    """Write each code block that has a title to the file of that name. Returns the modules' names."""
    files = re.findall(r'^```python title="(\w+)\.py"\n(.*?)^```', (DOCS / page).read_text(), re.M | re.S)
    for module, code in files:
        Path(f"{module}.py").write_text(code)
    return [module for module, _ in files]


def commands_of(page):
    """The page's `rl-data` and `python` commands, each as a list of words."""
    blocks = re.findall(r"^```sh\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    lines = "".join(blocks).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines if line.startswith(("rl-data ", "python "))]


def run(command, *more):
    program, *arguments = *command, *more
    if program == "rl-data":
        return Command(*arguments).wait()
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_the_first_run_writes_the_files_that_the_page_lists():
    page = "start/first-run.md"
    train, ppo, sac, show_help = commands_of(page)
    run(train, "total_steps=1100")
    files = re.findall(r"^\| `([\w/]+\.\w+)` \|", (DOCS / page).read_text(), re.M)
    assert files and all(Path("runs/cartpole", name).exists() for name in files)
    for command in ppo, sac:
        run(command, "trainer.fast_dev_run=1", "eval.episodes=1")
    assert "buffer" in run(show_help)


@pytest.mark.slow
def test_the_own_environment_and_agent_learn_and_resume():
    """On the grid, a perfect player averages -4.6, and one that never finds the goal gets -30."""
    save_files("start/own-environment.md")
    check, ppo = commands_of("start/own-environment.md")
    assert run(check).strip() in (DOCS / "start/own-environment.md").read_text()
    run(ppo)
    assert result("runs/ppo")["eval_return"] > -8

    save_files("start/own-agent.md")
    train, resume, evaluate, script = commands_of("start/own-agent.md")
    run(train)
    first_rows = metrics("runs/grid")
    assert next(float(row["eval/return"]) for row in first_rows if row["eval/return"]) < -20
    assert result("runs/grid")["eval_return"] > -8
    assert any(row["train/q"] for row in first_rows)

    run(resume)
    assert metrics("runs/grid")[: len(first_rows)] == first_rows
    assert result("runs/grid")["env_steps"] >= 15_000 and result("runs/grid")["eval_return"] > -8
    assert Path("runs/grid/curve.png").exists()
    assert float(re.search(r"mean return (\S+)", run(evaluate))[1]) > -8
    _, after_resume = re.findall(r"Greedy return: (\S+)", run(script))
    assert float(after_resume) > -8


@pytest.mark.slow
def test_the_first_experiment_sweeps_and_reports():
    save_files("start/experiment.md")
    shorter = {"total_steps=20_000": "total_steps=1400", "eval.every=2_000": "eval.every=200", "seed=0,1,2": "seed=0"}
    *_, report, _ = (run([shorter.get(word, word) for word in words]) for words in commands_of("start/experiment.md"))
    assert "agent.penalty=0.1" in report
    assert any(row["train/gap"] for row in metrics("runs/penalty/1"))
    assert Path("runs/penalty/report.png").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "page, module, least_return",
    [
        ("how-to/agents.md", "small_ppo", 100),  # Random play gets about 22 on CartPole.
        ("how-to/agents.md", "recurrent_dqn", -18),  # Never finding the goal gets -30.
        ("how-to/simulators.md", "line", -4),  # Standing still gets -10.
        ("how-to/agents.md", "held_noise", -2000),  # Too short to learn.
        ("how-to/estimators.md", "one_step", 1),  # These two runs are too short to learn.
        ("how-to/estimators.md", "hold_action", 1),
    ],
)
def test_a_program_of_the_guides(page, module, least_return):
    save_files("start/own-environment.md")
    assert module in save_files(page)
    (command,) = (words for words in commands_of(page) if f"{module}." in " ".join(words))
    run(command, "hydra.run.dir=run")
    assert result("run")["updates"] and result("run")["eval_return"] > least_return


def test_the_settings_page_lists_every_option_of_every_group():
    rows = dict(re.findall(r"^\| \[?`(\w+)`\S* \| (.*)", (DOCS / "reference/config.md").read_text(), re.M))
    files = [path for path in ROOT.glob("conf/*/*.yaml") if path.parent.name not in ("experiment", "schedule")]
    assert files and not [path for path in files if f"`{path.stem}`" not in rows[path.parent.name]]


def test_every_file_that_the_docs_name_exists():
    pages = [*DOCS.rglob("*.md"), *ROOT.glob("*.md")]
    folders = "|".join(path.name for path in [*ROOT.iterdir(), *(ROOT / "rl_data").iterdir()] if path.is_dir())
    text = "".join(page.read_text() for page in pages)
    named = set(re.findall(rf"[`( ]((?:{folders})/[\w/-]+\.(?:py|yaml|md|jsonl))\b", text))
    assert named and not [
        path for path in named if not any((base / path).exists() for base in (ROOT, ROOT / "rl_data"))
    ]
