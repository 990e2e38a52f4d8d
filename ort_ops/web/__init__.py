"""The step for other runtimes: JavaScript, WebGPU, Java. docs/formats.md describes the file."""
