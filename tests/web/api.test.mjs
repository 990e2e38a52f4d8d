// The package's own behaviour. test_package.py writes the step files, and names their folder and the runtime.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import * as ortOps from "ort-ops";

const { Trainer } = ortOps;
const ort = await import(process.env.RUNTIME);
ort.env.wasm.numThreads = 1;
const read = (name) => readFileSync(join(process.env.FOLDER, name));
const open = (name = "network") => Trainer.open(ort, read(`${name}.onnx`), { intraOpNumThreads: 1 });
const python = JSON.parse(read("python.json"));
const floats = (rows) => new ort.Tensor(Float32Array.from(rows.flat()), [rows.length, rows[0].length]);
const whole = (numbers, dims = [numbers.length]) => new ort.Tensor(BigInt64Array.from(numbers, BigInt), dims);
const data = { x: floats(python.x), target: whole(python.target) };
const batch = { x: floats(python.x.slice(0, 2)), target: whole([0, 1]) };

function assertClose(found, expected) {
  assert.deepEqual(Object.keys(found), Object.keys(expected));
  for (const [name, number] of Object.entries(expected)) {
    assert.ok(Math.abs(found[name] - number) < 1e-4, `${name} is ${found[name]}, not ${number}`);
  }
}

test("fit gives Python's history, with a schedule that it sizes and a last update that is partial", async () => {
  const trainer = await open("open-ended");
  const options = { epochs: 2, batch_size: 10, shuffle: false, validation: data, metrics: "accuracy" };
  const history = await trainer.fit(data, options);
  assert.equal(history.length, 2);
  for (const [index, row] of history.entries()) assertClose(row, python.history[index]);
});

test("the metrics are Python's", async () => {
  const values = { x: data.x, target: floats(python.target.map((each) => [each])) };
  assertClose(await (await open("linear")).evaluate(values, { metrics: ["mae", "rmse"] }), python.values);
  const sides = { x: data.x, target: whole(python.target.map((each) => each % 2)) };
  assertClose(await (await open("binary")).evaluate(sides, { metrics: "accuracy" }), python.binary);
});

test("a fit that is stopped, saved and resumed ends as one that was not", async () => {
  const [straight, stopped, resumed, stop] = [await open(), await open(), await open(), new AbortController()];
  const options = { epochs: 3, batch_size: 10 };
  await straight.fit(data, options);
  const on_step = (_, steps) => steps === 7 && stop.abort();
  await assert.rejects(stopped.fit(data, { ...options, signal: stop.signal, on_step }), { name: "AbortError" });
  await resumed.load_state(await stopped.save());
  assert.equal(resumed.steps, 7);
  assert.deepEqual(await resumed.fit(data, options), straight.history);
  assert.deepEqual(await resumed.save(), await straight.save());
  assert.equal((await resumed.fit(data, options)).length, 6);
});

test("shuffling shows each row once, in another order each epoch", async () => {
  const [trainer, losses] = [await open("linear"), []];
  trainer.lr = 0;
  const values = { x: data.x, target: floats(python.target.map((each) => [each])) };
  await trainer.fit(values, { epochs: 2, batch_size: 1, on_step: (loss) => losses.push(loss) });
  const [first, second] = [losses.splice(0, python.x.length), losses];
  assert.equal(new Set(first).size, python.x.length);
  assert.notDeepEqual(first, second);
  assert.deepEqual(first.sort(), second.sort());
});

test("batches may come from an array, or from a function of the epoch", async () => {
  const [listed, made, epochs] = [await open(), await open(), []];
  async function* batches(epoch) {
    epochs.push(epoch);
    yield* [batch, data];
  }
  assert.deepEqual(await made.fit(batches, { epochs: 2 }), await listed.fit([batch, data], { epochs: 2 }));
  assert.deepEqual(epochs, [0, 1]);
  await assert.rejects(made.fit(batches(0), { epochs: 2 }), /only once/);
});

test("calls that are not awaited take turns", async () => {
  const [patient, hasty] = [await open(), await open()];
  const expected = [await patient.step(batch)];
  patient.lr = 0.5;
  expected.push(await patient.step(batch), await patient.step(batch));
  const started = [hasty.step(batch)];
  hasty.lr = 0.5;
  assert.deepEqual(await Promise.all([...started, hasty.step(batch), hasty.step(batch)]), expected);
  assert.equal(hasty.lr, 0.5);
});

test("a bad batch gets Python's message, and changes nothing", async () => {
  const trainer = await open();
  await trainer.step(batch);
  const before = await trainer.save();
  for (const [change, message] of [
    [{ target: whole([0, 3]) }, python.messages.label],
    [{ x: floats([python.x[0], [0, Number.NaN, 0]]) }, python.messages.nan],
    [{ x: floats([[1, 2]]) }, python.messages.shape],
    [{ target: whole([0]) }, python.messages.rows],
    [{ target: whole([0, 2 ** 32]) }, /target\[1\] is 4294967296, which the step's int32 cannot hold/],
    [{ target: new ort.Tensor(Float32Array.of(0, 0.5), [2]) }, /target\[1\] is 0.5/],
    [{ target: whole([1, 0, 0, 0, 1, 0], [2, 3]) }, /not one-hot rows/],
    [{ target: new ort.Tensor(["a", "b"], [2]) }, /has type string/],
    [{ target: [0, 1] }, /'target' is not a tensor/],
    [{ label: batch.target }, /The data has 'label', but the inputs are 'x', 'target'/],
  ]) {
    await assert.rejects(trainer.step({ ...batch, ...change }), { name: "InputError", message });
  }
  await assert.rejects(trainer.step({ x: batch.x }), (error) => error instanceof ortOps.Error);
  assert.equal(await trainer.step({ x: new ort.Tensor(new Float32Array(), [0, 3]), target: whole([]) }), 0);
  assert.deepEqual(await trainer.save(), before);
  assert.equal(batch.x.location, "cpu");
});

test("a token past the table is named", async () => {
  const trainer = await open("tokens");
  const message = /is 11, but the table has only 11 rows|indices element out of data bounds, idx=11/;
  await assert.rejects(trainer.predict({ x: whole([1, 11], [1, 2]) }), { name: "InputError", message });
});

test("a file that is no step for JavaScript is named", async () => {
  const file = read("network.onnx");
  for (const [bytes, message] of [
    [read("model.onnx"), /not a whole training step.*runtime="web"/],
    [read("native.onnx"), /a step for Python and C.*runtime="web"/],
    [read("newer.onnx"), /format 2.*Upgrade/],
    [read("stripped.onnx"), /A tool may have rewritten it/],
    [Buffer.from("<!doctype html><title>Not found</title>"), /a web page/],
    [new Uint8Array(), /not a whole/],
    ...[0.01, 0.5, 0.999].map((share) => [file.subarray(0, file.length * share), /not a whole/]),
  ]) {
    await assert.rejects(Trainer.open(ort, bytes), { name: "ModelError", message });
  }
  await assert.rejects(Trainer.open(ort, "network.onnx"), /Read or fetch the file first/);
  await assert.rejects(Trainer.open(file), /must be the module/);
  await assert.rejects(Trainer.open(ort, file, { executionProviders: ["none"] }), { name: "BackendError" });
});

test("the file's bytes may be reused once it is open", async () => {
  const bytes = read("network.onnx");
  const trainer = await Trainer.open(ort, bytes);
  bytes.fill(0);
  assert.deepEqual(await trainer.export(), await (await open()).export());
});

test("weights alone leave the optimiser's state, and a bad state changes nothing", async () => {
  const trainer = await open();
  await trainer.step(batch);
  await trainer.load_state(read("weights.safetensors"));
  assert.deepEqual([trainer.steps, ...(await trainer.weights())["norm.shift"].data], [1, ...Array(8).fill(1)]);
  const before = await trainer.save();
  for (const [bytes, message] of [
    [await (await open("linear")).save(), /has 'weight\/w', which this Trainer has not/],
    [before.subarray(0, before.length - 1), /not a whole safetensors file/],
    [read("network.onnx"), /not a whole safetensors file/],
  ]) {
    await assert.rejects(trainer.load_state(bytes), { name: "InputError", message });
  }
  assert.deepEqual(await trainer.save(), before);
});

test("the state file of a Python checkpoint loads", async () => {
  const trainer = await open();
  await trainer.load_state(read("checkpoint.safetensors"));
  assert.equal(trainer.steps, 5);
});

test("bad arguments are named", async () => {
  const trainer = await open();
  await assert.rejects(trainer.fit(data, { batchSize: 2 }), /no option 'batchSize'.*'batch_size'/);
  await assert.rejects(trainer.fit(data, { epochs: 1.5 }), /epochs is 1.5/);
  await assert.rejects(trainer.fit({ ...data, target: batch.target }), /'target' has 2 rows, but 'x' has 47/);
  await assert.rejects(trainer.evaluate(data, { metrics: "mae" }), /suits no target/);
  await assert.rejects(trainer.fit(data, { on_step: () => trainer.step(batch) }), /is in fit/);
  assert.throws(() => Object.assign(trainer, { lr: -1 }), /lr is -1/);
  assert.throws(() => Object.assign(trainer, { labels: ["a", "a"] }), /2 to 3 different names/);
  await trainer.release();
  await assert.rejects(trainer.step(batch), /was released/);
});
