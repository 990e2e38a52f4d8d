/** The loss and metrics over a whole data set, in inference mode. */

import type { Tensor } from "onnxruntime-common";
import { type HostTensor, sizeOf } from "./arrays.js";
import { checked, rowCount } from "./batches.js";
import type { Source } from "./data.js";
import { InputError, quoted } from "./errors.js";
import { OUTPUT, type Target } from "./step-file.js";
import type { Stepper } from "./stepper.js";
import { inTurn } from "./turns.js";

type Elements = (output: Tensor, expected: HostTensor, target: Target) => Iterable<number>;

function* hits(output: Tensor, expected: HostTensor, target: Target): Iterable<number> {
  const [scores, axis] = [output.data as Float32Array, (target.axis + output.dims.length) % output.dims.length];
  const [classes, inner] = [output.dims[axis] ?? 1, sizeOf(output.dims.slice(axis + 1))];
  for (let index = 0; index < expected.data.length; index++) {
    const label = Number(expected.data[index]);
    if (label === target.ignore_index) continue;
    if (target.kind === "binary") {
      yield Number(Number(scores[index]) > (target.probabilities ? 0.5 : 0) === label > 0.5);
      continue;
    }
    const start = Math.floor(index / inner) * classes * inner + (index % inner);
    let best = 0;
    for (let each = 1; each < classes; each++) {
      if (Number(scores[start + each * inner]) > Number(scores[start + best * inner])) best = each;
    }
    yield Number(best === label);
  }
}

function* errors(output: Tensor, expected: HostTensor, target: Target): Iterable<number> {
  if (output.dims.join() !== expected.dims.join()) {
    throw new InputError(`mae and rmse need '${target.name}' in the shape of '${target.output}'. Use predict.`);
  }
  const found = output.data as Float32Array;
  for (let index = 0; index < found.length; index++)
    yield Math.abs(Number(found[index]) - Number(expected.data[index]));
}

const NAMED = {
  accuracy: { forClasses: true, elements: hits, power: 1 },
  mae: { forClasses: false, elements: errors, power: 1 },
  rmse: { forClasses: false, elements: errors, power: 2 },
};
export type Metrics = keyof typeof NAMED | readonly (keyof typeof NAMED)[];
export type Chosen = { name: string; index: number; target: Target; elements: Elements; power: number }[];

/** A metric is taken for each target that it suits. */
export function choose(metrics: Metrics, targets: readonly Target[]): Chosen {
  return [metrics].flat().flatMap((metric) => {
    if (!Object.hasOwn(NAMED, metric)) {
      throw new InputError(`There is no metric '${metric}'. Choose from ${quoted(Object.keys(NAMED))}.`);
    }
    const suited = targets.filter(({ kind }) => NAMED[metric].forClasses === (kind !== "values"));
    if (!suited.length) throw new InputError(`The metric '${metric}' suits no target of this loss. Choose another.`);
    return suited.map((target) => {
      const name = suited.length === 1 ? metric : `${metric}/${target.name}`;
      return { name, index: targets.indexOf(target), target, ...NAMED[metric] };
    });
  });
}

export async function evaluate(stepper: Stepper, source: Source, chosen: Chosen): Promise<Record<string, number>> {
  const { manifest } = stepper.file;
  const terms: { total: number; count: number }[] = [];
  const sums = chosen.map((metric) => ({ ...metric, total: 0, count: 0 }));
  for await (const batch of source.batches(0)) {
    const feeds = checked(batch(), manifest.evaluation.inputs, manifest);
    if (!rowCount(feeds)) continue;
    const results = await inTurn(() => stepper.run("evaluation", feeds));
    (results.counts as Tensor & { data: Float32Array }).data.forEach((count: number, index: number) => {
      const { total, count: before } = terms[index] ?? { total: 0, count: 0 };
      terms[index] = { total: total + Number(results.means?.data[index]) * count, count: before + count };
    });
    for (const sum of sums) {
      const [output, expected] = [results[OUTPUT + sum.index] as Tensor, feeds.get(sum.target.name) as HostTensor];
      for (const element of sum.elements(output, expected, sum.target)) {
        sum.total += element ** sum.power;
        sum.count++;
      }
    }
  }
  if (!terms.length) throw new InputError("The data to evaluate has no rows.");
  return Object.fromEntries([
    ["loss", terms.reduce((loss, { total, count }) => loss + total / (count || 1), 0)],
    ...sums.map(({ name, total, count, power }) => [name, (total / (count || 1)) ** (1 / power)]),
  ]);
}
