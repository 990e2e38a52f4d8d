/** Turns a graph's `status` into its message, whose template is a Python format string. */

function formatted(number: number, form: string | undefined): string {
  if (!Number.isFinite(number)) return Number.isNaN(number) ? "nan" : number > 0 ? "inf" : "-inf";
  return form === ".0f" ? number.toFixed(0) : String(form ? Number(number.toPrecision(6)) : number);
}

export function explain(status: Float32Array, messages: string[], weights: string[]): string | undefined {
  const [code = 0, index = 0, found = 0, other = 0] = status;
  if (code === 0) return undefined;
  const numbers: Record<string, number> = { index, found, other };
  const template = messages[code - 1] ?? `The status is ${status.join(", ")}.`;
  return template.replace(/\{\{|\}\}|\{(\w+)(?::([^}]*))?\}/g, (brace, name?: string, form?: string) => {
    if (name === undefined) return brace.charAt(0);
    return name === "weight" ? (weights[index] ?? "") : formatted(numbers[name] ?? 0, form);
  });
}
