import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.serving.test_other_runtimes import installation


def write_job(folder, file, batches):
    """The step file and the batches, as scenarios.mjs reads them."""
    onnx.save(file, folder / "step.onnx")
    listed = []
    for index, batch in enumerate(batches):
        listed.append([])
        for name, given in batch.items():
            array, stored = given.astype(np.float32) if given.dtype == np.float16 else given, f"{index}.{name}"
            array.tofile(folder / stored)
            listed[-1].append({"name": name, "type": array.dtype.name, "dims": array.shape, "file": stored})
    (folder / "batches.json").write_text(json.dumps(listed))


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A folder outside the checkout with the tests' scripts, where `ort-ops` is the packed package."""
    modules = installation("ORT_OPS_NODE_MODULES", "a node_modules folder such as .ci/other-runtimes makes")
    folder = tmp_path_factory.mktemp("project")
    (folder / "node_modules").symlink_to(modules)
    for script in Path(__file__).parent.glob("*.mjs"):
        shutil.copy(script, folder)
    return folder


@pytest.fixture(scope="session")
def chromium():
    return installation("ORT_OPS_CHROMIUM", "a Chromium program")


@pytest.fixture(scope="session", params=["node", "wasm", "webgpu"])
def runtime(request, project):
    """Runs a function of scenarios.mjs on the job in a folder."""
    if request.param in ("webgpu", "jsep"):
        request.getfixturevalue("chromium")
    command = ["node", "--expose-gc", project / "runner.mjs", request.param]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:

        def run(scenario, folder, **settings):
            print(
                json.dumps({"scenario": scenario, "folder": str(folder), "settings": settings}),
                file=node.stdin,
                flush=True,
            )
            seen = json.loads(node.stdout.readline())
            assert "error" not in seen, seen["error"]
            return seen

        run.name = request.param
        yield run
