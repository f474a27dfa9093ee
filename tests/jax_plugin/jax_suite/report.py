"""Counts the plugin's results against the CPU's, and groups the failures by cause."""

import re
import textwrap
from collections import Counter, defaultdict

from tests.jax_plugin.jax_suite.exclusions import reason_to_exclude

_WRONG_VALUE = re.compile(
    r"AssertionError: .*(Not equal to tol|Arrays are not|Mismatched elements)", re.DOTALL
)
_AGAINST = ("wrong value", "crashed", "failed", "skipped", "another case")


def verdict(record, baseline):
    """For a case that passes on the CPU: "passed", "excluded", or one of the kinds that count against us."""
    if record is None or (record.outcome != "crashed" and record.arguments != baseline.arguments):
        return "another case"
    if reason_to_exclude(record):
        return "excluded"
    if record.outcome != "failed":
        return record.outcome
    return "wrong value" if _WRONG_VALUE.match(record.message) else "failed"


def _cause(kind, name, record):
    if kind in ("wrong value", "another case"):
        return re.sub(r"\d+$", "", name)
    if kind == "excluded":
        return reason_to_exclude(record)
    return re.sub(r"\d+", "#", record.message.partition("\n")[0])[:150]


def _share(part, whole):
    return f"{part} of {whole} ({part / whole:.2%})" if whole else "none"


def write_up(names, plugin, cpu_names, cpu, trusted):
    """The summary and the details, from each platform's names of cases and its records.

    The `trusted` records are the plugin's passes that stand in for the CPU's, where it has none.
    """
    names, cpu_names = set(names), set(cpu_names)
    assumed, cpu = len(cpu_names.intersection(trusted).difference(cpu)), trusted | cpu
    passing = {name: cpu[name] for name in cpu_names if name in cpu and cpu[name].outcome == "passed"}
    verdicts = {
        name: verdict(plugin.get(name), baseline)
        for name, baseline in sorted(passing.items())
        if name in plugin or name not in names
    }
    counts, by_file = Counter(verdicts.values()), defaultdict(Counter)
    for name, kind in verdicts.items():
        by_file[name.partition(":")[0]][kind] += 1
    excluded = Counter(reason_to_exclude(plugin[name]) for name in verdicts if verdicts[name] == "excluded")
    ran_as = Counter(plugin[name].ran_as for name, kind in verdicts.items() if kind == "passed")
    unmatched = Counter(
        plugin[name].outcome for name in names & cpu_names if name in plugin and name not in cpu
    )

    kinds, counted = ("passed", "excluded", *_AGAINST), len(verdicts) - counts["excluded"]
    lines = [f"{'':34}" + "".join(f"{kind:>14}" for kind in kinds)]
    for file, own in [*by_file.items(), ("all", counts)]:
        lines.append(f"{file:34}" + "".join(f"{own[kind]:14}" for kind in kinds))
    lines += [
        "",
        f"Of the cases that pass on the CPU, the plugin passes {_share(counts['passed'], len(verdicts))}.",
        f"Without the exclusions, {_share(counts['passed'], counted)}.",
        *(f"{count:6} are excluded for {reason}" for reason, count in excluded.most_common()),
        f"Skips count as failures. Of the cases that passed, JAX would run {ran_as['gpu']} only on platforms "
        f"such as its GPUs, and {ran_as['cpu']} only on its CPU.",
    ]
    if assumed:
        lines.append(f"The CPU did not run {assumed} of the cases that passed, and is taken to pass them.")
    if (unrun := len(names - set(plugin))) or unmatched:
        lines.append(
            f"INCOMPLETE: {unrun} of {len(names)} cases did not run with the plugin. Of those that did, "
            f"{unmatched.total()} are not counted because the CPU did not run them: {dict(unmatched)}."
        )
    return "\n".join(lines), _details(verdicts, plugin)


def _details(verdicts, plugin):
    lines = []
    for kind in (*_AGAINST, "excluded"):
        groups = defaultdict(list)
        for name in (name for name, own in verdicts.items() if own == kind):
            groups[_cause(kind, name, plugin.get(name))].append(name)
        for cause, names in sorted(groups.items(), key=lambda group: -len(group[1])):
            lines.append(f"== {kind}, {len(names)}: {cause}")
            for name in names:
                record = plugin.get(name)
                lines.append(f"{name} {record.arguments}" if record else f"{name} was not generated")
                lines += [textwrap.indent(record.message, "    ")] if record and kind != "excluded" else []
    return "\n".join(lines)
