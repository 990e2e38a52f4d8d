"""Builds the page into a folder of static files, and serves that on this machine. It needs Node 20 or newer."""

import argparse
import os
import shutil
import subprocess
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

from network import write_steps

HERE = Path(__file__).absolute().parent
PACKAGES = ["onnxruntime-web@^1.31", "idb-keyval@6", "esbuild"]
RUNTIME_FILES = ["ort.wasm.bundle.min.mjs", "ort.webgpu.bundle.min.mjs", "ort-wasm-simd-threaded.*"]
HEADERS = {
    # The browser itself then refuses to send anything elsewhere.
    "Content-Security-Policy": "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; img-src 'self' data:",
    # WebAssembly gets threads only with these two.
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
    "Cache-Control": "no-cache",
}


class Handler(SimpleHTTPRequestHandler):
    extensions_map = {".mjs": "text/javascript", ".js": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012

    def end_headers(self) -> None:
        for name, value in HEADERS.items():
            self.send_header(name, value)
        super().end_headers()

    def log_message(self, format: str, *arguments: object) -> None:
        pass


def build(folder: Path, npm: str) -> Path:
    site, package, modules = folder / "site", folder / "package", folder / "node_modules"
    site.mkdir(parents=True, exist_ok=True)

    def run(*arguments: str | Path, cwd: Path = folder) -> None:
        environment = {**os.environ, "NODE_PATH": str(modules)}
        subprocess.run([npm, "--loglevel=error", *arguments], cwd=cwd, env=environment, check=True, stdout=2)

    shutil.copytree(HERE.parents[1] / "js", package, ignore=shutil.ignore_patterns("node_modules"), dirs_exist_ok=True)
    run("install", cwd=package)
    run("pack", cwd=package)
    run("install", "--prefix", folder, "--ignore-scripts", *PACKAGES, max(package.glob("*.tgz"), key=os.path.getmtime))
    bundling = ["--bundle", "--format=esm", "--log-level=warning", f"--outdir={site}"]
    run("exec", "--", "esbuild", HERE / "page.js", HERE / "worker.js", *bundling)
    runtime = (path for pattern in RUNTIME_FILES for path in (modules / "onnxruntime-web/dist").glob(pattern))
    for path in (HERE / "index.html", HERE / "style.css", *runtime):
        shutil.copy(path, site)
    write_steps(site)
    return site


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000, help="0 takes any free one")
    parser.add_argument("--folder", type=Path, default=HERE / "build", help="the static files go into its `site`")
    given = parser.parse_args()
    if (npm := shutil.which("npm")) is None:
        raise SystemExit("npm is missing. Install Node 20 or newer, which brings it.")
    folder = given.folder.absolute()
    try:
        server = ThreadingHTTPServer(("127.0.0.1", given.port), partial(Handler, directory=str(folder / "site")))
    except OSError as error:
        raise SystemExit(f"Cannot use port {given.port}: {error.strerror}. Choose another with --port.") from None
    with server, suppress(KeyboardInterrupt):
        build(folder, npm)
        print(f"Open http://127.0.0.1:{server.server_port}/ (Ctrl-C stops)", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
