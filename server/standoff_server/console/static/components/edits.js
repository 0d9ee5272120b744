// Concurrent edits. A form sends only the fields that its user changed, and never silently replaces another user's.

const getField = (record, name) => (Object.hasOwn(record, name) ? record[name] : null);
const hasEqualField = (left, right, name) =>
  JSON.stringify(getField(left, name)) === JSON.stringify(getField(right, name));

/** Returns the fields of `after` that differ from `before`. A removed field is null. */
export function findChanges(before, after) {
  const names = Object.keys({ ...before, ...after });
  return Object.fromEntries(
    names
      .filter(
        (name) => Object.hasOwn(before, name) !== Object.hasOwn(after, name) || !hasEqualField(before, after, name),
      )
      .map((name) => [name, getField(after, name)]),
  );
}

/** Returns `record` with `expires_at` in the format that an expiry field produces, so that the two can be compared. */
export const normalizeExpiry = (record) => ({
  ...record,
  expires_at: record.expires_at && new Date(record.expires_at).toISOString(),
});

/**
 * Creates a function `(changes, latest)` that throws if another user has set a field of `changes` to a different value
 * since `initial`. It throws once for each such value, which `describeField(name, value)` displays.
 */
export function createConflictCheck(initial, describeField) {
  let acknowledged = initial;
  return function requireNoConflict(changes, latest) {
    const conflicts = Object.keys(changes)
      .filter((name) => !hasEqualField(acknowledged, latest, name) && !hasEqualField(changes, latest, name))
      .map((name) => [name, getField(latest, name)]);
    if (!conflicts.length) return;
    acknowledged = { ...acknowledged, ...Object.fromEntries(conflicts) };
    const descriptions = conflicts.map(([name, value]) => describeField(name, value)).join("; ");
    throw new Error(
      `nothing was saved, because someone else has changed it: ${descriptions}. Save again to replace that`,
    );
  };
}
