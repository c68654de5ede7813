"""The scripts read in one order, and what they repeat is word for word the same."""

import ast
import re

import pytest
from helpers import ROOT, SCRIPTS

DIVIDER = "# ======== The algorithm ends here."
SOURCES = {name: (ROOT / "algos" / f"{name}.py").read_text() for name in SCRIPTS}
DQNS = "apex_dqn dqn_per dqn_per_atari"
ACTOR_CRITICS = "ddpg_her ddpg_per sac_per"
# Above the divider: the scripts of a group, and the definitions that they have in common.
GROUPS = {
    "a2c reinforce": "Actor act policy_loss",
    "a2c ppo ppo_lstm reinforce": "mlp",
    "ppo ppo_lstm reinforce": "standardize",
    "ppo ppo_lstm": "gae scaled_rewards clipped_objective",
    "ddpg_her ddpg_per": "mu td_target",
    "ddpg_her ddpg_per ensemble_ddpg": "next_noise",
    "bootstrapped_dqn ensemble_ddpg": "Trunk Heads scale_gradient",
    "apex_dqn bootstrapped_dqn dqn_per_atari": "as_learned",
    "apex_dqn bootstrapped_dqn dqn_per_atari ensemble_ddpg sac_per": "ConvNet",
    "bootstrapped_dqn dqn_per dqn_per_atari tabular_q": "epsilon_at",
    DQNS: "dueling_q td_target action_values",
    ACTOR_CRITICS: "q_values",
    f"{DQNS} bootstrapped_dqn tabular_q": "epsilon_greedy",
    f"{DQNS} {ACTOR_CRITICS}": "FeedForward",
    f"{DQNS} {ACTOR_CRITICS} bootstrapped_dqn ensemble_ddpg": "td_loss",
}
OWN_SECTIONS = {"Particular to this script", "Other names", "The papers' own settings"}


def algorithm(name):
    """The text of each definition above the divider."""
    source = SOURCES[name].split(DIVIDER)[0]
    return {node.name: ast.unparse(node) for node in ast.parse(source).body if hasattr(node, "name")}


def sections(name):
    """Below the divider, the text under each `# ---- Title`."""
    plumbing = SOURCES[name].split(DIVIDER)[1].split('\nif __name__ == "__main__":')[0]
    return {
        title: text.strip()
        for title, text in re.findall(r"^# ---- (.*)\n((?:(?!# ---- ).*\n)*)", plumbing, re.MULTILINE)
    }


@pytest.mark.parametrize("group", GROUPS)
def test_a_group_shares_its_definitions(group):
    first, *others = map(algorithm, group.split())
    for name in GROUPS[group].split():
        assert all(other[name] == first[name] for other in others), name


@pytest.mark.parametrize("title", sorted({title for name in SCRIPTS for title in sections(name)} - OWN_SECTIONS))
def test_sections_with_one_title_have_one_text(title):
    first, *others = (found[title] for found in map(sections, SCRIPTS) if title in found)
    assert all(other == first for other in others)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_algorithm_comes_first_and_alone(name):
    first, *_, last = definitions = algorithm(name)
    assert (first, last) == ("Args", "train") and SOURCES[name].count(DIVIDER) == 1
    assert not re.search(
        r"Refusal|refusing|sys\.exit|torch\._|bfloat16|\.save\(|\.log\(\{", "".join(definitions.values())
    )
