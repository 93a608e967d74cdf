import os
import re
import subprocess

from tests.serving import installed


def test_the_demo_trains_minilm_serves_it_and_cleans_up(tmp_path):
    command = [*installed("TRAINING"), "demo"]
    env = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert "Unclosed" not in done.stderr
    assert re.search(r"500 predictions at \d+ a second. Latency: median \d+ ms", done.stdout)
    assert re.search(r"u\d+ positive .*(love|great|happy|wonderful)", done.stdout)
    assert "synthetic" in done.stdout and "foldstream train posts.csv" in done.stdout
    assert not list(tmp_path.glob("foldstream*"))
