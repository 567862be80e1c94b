"""Forks, Ctrl-C and dropped sessions. Each script has a process of its own, so that a hang only fails its test."""

import os
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

PREAMBLE = """
import os, signal, sys, threading, time
from pathlib import Path

import numpy as np
import onnx.parser

import ketch

GRAPH = onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
    g (float[n,k] x) => (float[n,n] y) <float[1,2] a = {1, 2}, float[2,1] b = {1, 0}> {
        one = MatMul(a, b) s = Mul(x, one) t = Transpose(x) y = MatMul(s, t)
    }''').SerializeToString()


def check(session, rows, columns=8):
    x = (np.arange(rows * columns, dtype=np.float32) % 5).reshape(rows, columns)
    assert (session.run(None, {"x": x})[0] == x @ x.T).all()


def in_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(200)
        work()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def wait_for(name):
    while not Path(name).exists():
        time.sleep(0.01)
"""

# While the file `hold` exists, a kernel's compilation says that it has begun and does not end.
COMPILER = """#!/bin/sh
while [ -e "{0}/hold" ]; do touch "{0}/held"; sleep 0.02; done
exec g++ "$@"
"""


@pytest.fixture
def script(tmp_path):
    def run(text, **variables):
        command = [sys.executable, "-c", PREAMBLE + dedent(text)]
        try:
            done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, timeout=240)
        finally:
            (tmp_path / "hold").unlink(missing_ok=True)
        assert done.returncode == 0, done.stderr.decode()

    return run


@pytest.fixture
def held_compiler(tmp_path):
    (compiler := tmp_path / "compiler").write_text(COMPILER.format(tmp_path))
    compiler.chmod(0o755)
    return {"CXX": str(compiler), "KETCH_CACHE": str(tmp_path / "cache")}


@pytest.mark.parametrize("target", ["cpu", "sim", "ref"])
def test_inherited_and_new_sessions_work_in_forked_children(script, target):
    script(f"""
        session = ketch.InferenceSession(GRAPH, target="{target}")
        check(session, 4)
        # Large enough for threads to share its copy.
        negate = '<ir_version: 10, opset_import: ["": 21]> g (float[600000] x) => (float[600000] y) {{ y = Neg(x) }}'
        large = ketch.InferenceSession(onnx.parser.parse_model(negate).SerializeToString(), target="{target}")

        def work():
            for rows in (4, 6):
                check(session, rows)
            check(ketch.InferenceSession(GRAPH, target="{target}"), 4)
            assert (large.run(None, {{"x": np.ones(600000, np.float32)}})[0] == -1).all()

        in_child(lambda: (work(), in_child(work)))
        work()
        in_child(work)
    """)


def test_a_session_keeps_to_its_own_threads_in_a_child_too(script):
    script(
        """
        def wait_for_threads(count):
            while len(os.listdir("/proc/self/task")) != count:
                time.sleep(0.01)

        before = len(os.listdir("/proc/self/task"))
        session = ketch.InferenceSession(GRAPH, target="cpu", threads=5)
        check(session, 64)
        wait_for_threads(before + 5)
        in_child(lambda: (check(session, 64), wait_for_threads(1 + 5)))
        del session
        wait_for_threads(before)
    """,
        OPENBLAS_NUM_THREADS="1",
    )


@pytest.mark.parametrize("target", ["cpu", "sim"])
def test_a_fork_may_come_while_other_threads_run_and_compile(script, target):
    script(f"""
        session, done = ketch.InferenceSession(GRAPH, target="{target}"), threading.Event()

        def serve():
            while not done.is_set():
                for rows in (4, 6, 6, 6, 6):
                    check(session, rows)

        def work():
            global session
            check(session, 6)
            del session

        threads = [threading.Thread(target=serve, daemon=True) for _ in range(3)]
        for thread in threads:
            thread.start()
        for _ in range(20):
            in_child(work)
        done.set()
        for thread in threads:
            thread.join()
    """)


FORKED_FROM_A_GPU = """
    session = ketch.InferenceSession(GRAPH)
    assert session.target in ("cuda", "hip")
    check(session, 4)

    def work():
        global session
        for use in (lambda: check(session, 4), lambda: check(session, 6), lambda: ketch.InferenceSession(GRAPH)):
            try:
                use()
                os._exit(2)
            except ketch.DeviceError as error:
                assert "spawn" in str(error), error
        del session
        check(ketch.InferenceSession(GRAPH, target="cpu"), 4)

    in_child(work)
    check(session, 4)
"""


CUDA, ROCM = "cuda.so.1 nvrtc.so.13", "amdhip64.so.7 hiprtc.so.7 amd_comgr.so.3"


def stand_ins(tmp_path, names):
    """The variables with which a process finds stand-ins for these libraries."""
    library = Path(os.environ.get("KETCH", "ketch")).with_name("libketch_stand_in.so")
    if not library.exists():
        pytest.skip("needs the stand-in drivers, which `cargo build --workspace` makes")
    (tmp_path / "lib").mkdir()
    for name in names.split():
        (tmp_path / "lib" / f"lib{name}").symlink_to(library.resolve())
    places = dict.fromkeys(["ROCM_PATH", "CUDA_HOME", "KETCH_CACHE"], str(tmp_path))
    return {"LD_LIBRARY_PATH": str(tmp_path / "lib"), "CUDA_VISIBLE_DEVICES": "", **places}


@pytest.mark.parametrize("names", [CUDA, ROCM])
def test_a_child_of_a_stand_in_gpus_user_is_told_to_spawn(script, tmp_path, names):
    script(FORKED_FROM_A_GPU, **stand_ins(tmp_path, names))


def test_compilers_run_in_children_that_leave_nothing_behind(script, tmp_path):
    # The children would fail if they ran this.
    (tmp_path / "sitecustomize.py").write_text("import os, sys\nif '--serve-compiler' in sys.orig_argv: os._exit(1)")
    script(
        """
        def has_children():
            # A zombie counts.
            try:
                os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            except ChildProcessError:
                return False
            return True

        check(ketch.InferenceSession(GRAPH), 4)
        assert has_children()
        while has_children():
            time.sleep(0.1)
        """,
        **stand_ins(tmp_path, ROCM),
        PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]),
    )


def test_a_compiler_that_crashes_is_an_error(script, tmp_path):
    script(
        """
        try:
            check(ketch.InferenceSession(GRAPH, target="hip"), 4)
            sys.exit("it ran")
        except ketch.KetchError as error:
            assert "hiprtc's process died" in str(error), error
        """,
        **stand_ins(tmp_path, ROCM),
        KETCH_STAND_IN_FAILS="hiprtcCompileProgram",
    )


@pytest.mark.parametrize("name", ["python-that-fails", "application"])
def test_kernels_are_compiled_where_no_interpreter_can_be_started(script, tmp_path, name):
    (program := tmp_path / name).write_text("#!/bin/sh\ntouch started; exit 1")
    program.chmod(0o755)
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.executable = {str(program)!r}")
    paths = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    script("check(ketch.InferenceSession(GRAPH), 4)", **stand_ins(tmp_path, ROCM), PYTHONPATH=paths)
    assert (tmp_path / "started").exists() == name.startswith("python")


@pytest.mark.skipif(not Path("/dev/nvidiactl").exists(), reason="needs a GPU")
def test_a_child_of_a_real_gpus_user_is_told_to_spawn(script):
    script(FORKED_FROM_A_GPU)


def test_ctrl_c_interrupts_the_compilation_of_a_later_run(script, held_compiler):
    script(
        """
        signal.signal(signal.SIGINT, signal.default_int_handler)
        session = ketch.InferenceSession(GRAPH, target="sim")
        check(session, 4)
        Path("hold").touch()
        threading.Thread(target=lambda: (wait_for("held"), os.kill(os.getpid(), signal.SIGINT))).start()
        try:
            check(session, 6)
            sys.exit("the run ended")
        except KeyboardInterrupt:
            check(session, 4)
        Path("hold").unlink()
        check(session, 6)
        """,
        **held_compiler,
    )


def test_other_threads_run_while_a_dropped_session_waits_for_its_compiler(script, held_compiler):
    script(
        """
        session = ketch.InferenceSession(GRAPH, target="sim")
        check(session, 4)
        check(session, 6)
        Path("hold").touch()
        # A size that recurs is compiled for in the background.
        while not Path("held").exists():
            check(session, 40)
        threading.Timer(0.3, Path("hold").unlink).start()
        del session
        assert not Path("hold").exists(), "the session did not wait"
        """,
        **held_compiler,
    )
