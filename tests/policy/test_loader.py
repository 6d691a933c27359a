import json
import textwrap

import pytest
import yaml

from fp8plan.errors import PolicyError
from fp8plan.policy import globs
from fp8plan.policy.loader import PRESETS, load_policy

CANONICAL_POLICY = """\
extends: o2
fp8_when: always
tokens: 4096
defaults:
  variance: bf16
  master: 32
rules:
  - match: "model.layers.*.mlp.down_proj"
    matmul: {scaling: row}
  - match: {block: [0, -1]}
    matmul: bf16
"""


@pytest.fixture
def load_text(tmp_path, monkeypatch):
    """A function that writes a policy file into the working directory and loads it."""
    monkeypatch.chdir(tmp_path)

    def write_and_load(text, name="my.yaml"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return load_policy(name)

    return write_and_load


def get_settings(policy):
    """Return the settings of `policy`, without its name and source locations."""
    return (
        policy.fp8_when,
        policy.tokens,
        policy.sensitive,
        policy.defaults,
        [(rule.match, rule.settings) for rule in policy.rules],
    )


def test_presets_match_documented_table():
    roles = ("output", "saved", "master", "grad", "momentum", "variance", "reduce", "gather")
    assert {name: tuple(load_policy(name).defaults[role] for role in roles) for name in PRESETS} == {
        "bf16": ("bf16", "bf16", 32, "bf16", "fp32", "fp32", "bf16", "bf16"),
        "o1": ("fp8", "fp8", 32, "fp8", "fp32", "fp32", "fp8", "fp8"),
        "o2": ("fp8", "fp8", 24, "fp8", "fp8", "fp8", "fp8", "fp8"),
        "o3": ("fp8", "fp8_inner", 24, "fp8", "fp8", "fp8", "fp8", "fp8"),
        "blockwise": ("fp8", "fp8", 32, "bf16", "bf16", "bf16", "bf16", "bf16"),
    }


def test_load_policy_prefers_file_to_preset_only_for_full_file_name(load_text):
    expected = get_settings(load_policy("o2"))
    assert get_settings(load_policy("O2")) == expected
    assert get_settings(load_policy("o2.yaml")) == expected
    assert load_text("extends: o2\ntokens: 7", "o2.yaml").tokens == 7
    assert load_policy("o2").tokens == 8192


def test_extends_resolves_relative_path_and_child_overrides_base(tmp_path):
    (tmp_path / "base.yaml").write_text(CANONICAL_POLICY)
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/child.yaml").write_text(
        "extends: ../base.yaml\ndefaults: {master: 16}\nrules: [{match: a, grad: bf16}]"
    )
    policy = load_policy(tmp_path / "sub/child.yaml")
    assert policy.tokens == 4096
    assert policy.defaults["master"] == 16
    assert policy.defaults["variance"] == "bf16"
    assert [rule.source_location.rpartition("/")[2] for rule in policy.rules] == [
        "base.yaml:8",
        "base.yaml:10",
        "child.yaml:3",
    ]


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_POLICY.replace("\n", "\r\n"),
        CANONICAL_POLICY.encode("utf-8-sig"),
        CANONICAL_POLICY.encode("utf-16"),
        CANONICAL_POLICY.replace("extends: o2", "Extends: O2").replace("bf16", "BF16").replace("row", "Rowwise"),
        CANONICAL_POLICY.replace("bf16", "bfloat16").replace("32", "32 bits").replace("fp8_when", "fp8-when"),
        CANONICAL_POLICY.replace("master: 32", "master: fp32\n  grad:\n  momentum: ~").replace(
            "extends: o2", "sensitive:"
        ),
        f"---\nformat: 1\n{CANONICAL_POLICY}  -\n",
        CANONICAL_POLICY.replace("variance: bf16", "<<: {variance: &precision bf16}").replace(
            "matmul: bf16", "matmul: *precision"
        ),
        json.dumps(yaml.safe_load(CANONICAL_POLICY)),
    ],
    ids=["CRLF", "BOM", "UTF-16", "case", "spellings", "empty keys", "document start", "anchors", "JSON"],
)
def test_load_policy_accepts_encoding_and_spelling_variants(load_text, text):
    assert get_settings(load_text(text)) == get_settings(load_text(CANONICAL_POLICY))


@pytest.mark.parametrize("name", ["my.yml", "MY.YAML", "my.json"])
def test_load_policy_ignores_file_extension(load_text, name):
    text = json.dumps(yaml.safe_load(CANONICAL_POLICY), indent=2)
    assert get_settings(load_text(text, name)) == get_settings(load_text(CANONICAL_POLICY))


def test_load_policy_treats_empty_file_as_default_preset(load_text):
    assert get_settings(load_text("# nothing yet\n")) == get_settings(load_policy("o2"))


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tokens: 1\ndefault: {}", r'my.yaml:2: unknown key "default"\n  Did you mean "defaults"\?'),
        ("defaults:\n  grad: fp8\n  varience: bf16", r'my.yaml:3: unknown key "varience"\n  Did you mean "variance"'),
        ("defaults:\n  matmul: fp16", r'my.yaml:2: `matmul` cannot be "fp16"\n  Did you mean "bf16"'),
        ("defaults:\n  master: 20", r"my.yaml:2: `master` cannot be \"20\"\n.*16, 24, 32"),
        ("rules:\n- match: {kind: haed}\n  grad: fp8", r'my.yaml:2: `kind` cannot be "haed"\n  Did you mean "head"'),
        ("tokens: 1\nTokens: 2", r'my.yaml:2: duplicate key "tokens", first set on line 1'),
        ("tokens: lots", r'my.yaml:1: `tokens` cannot be "lots"'),
        ("tokens: 1e-3", r'my.yaml:1: `tokens` cannot be "1e-3"\n.*integer'),
        pytest.param("format: " + "9" * 5000, "Upgrade", id="long format"),
        ("tokens: 0", r"my.yaml:1: `tokens` cannot be .*\n.*greater than 0"),
        ("rules:\n- match: a\n  grad: fp8\n- match:\n  grad: fp8", r"my.yaml:4: this rule has no `match`"),
        ("rules:\n- match: {}\n  grad: fp8", r"my.yaml:2: this rule has an empty match"),
        ("rules:\n- match: a", r"my.yaml:2: this rule sets nothing"),
        ("rules:\n  match: a\n  grad: fp8", r"my.yaml:1: `rules` must be a list"),
        ("rules:\n- match: *.mlp\n  grad: fp8", r"my.yaml:2: .*\n.*in quotes"),
        ("defaults:\n\tgrad: fp8", r"my.yaml:2: .*\n  Use spaces"),
        ("```yaml\ntokens: 1\n```", r"my.yaml:1: .*\n  Remove the ```"),
        ("extends:\xa0o2\ntokens: 1", "no-break space"),
        ("extends:o2", r"my.yaml:1: a policy must be `key: value` lines"),
        ("tokens: 1\nextends: 02", r'my.yaml:2: no preset or file is named "02"\n  Did you mean "o2"'),
        ("extends: my.yaml", r"my.yaml:1: `extends` forms a cycle: my.yaml -> my.yaml"),
        ("format: 2\nnew_key: 1", r"my.yaml:1: this policy has format 2.*\n  Upgrade"),
        (b"tokens: \xff\xfe", r"my.yaml: this is not UTF-8"),
        pytest.param(ALIAS_BOMB, "too large", id="alias bomb"),
        pytest.param("a: &a [*a]", "too large", id="cycle"),
        pytest.param("[" * 5000, "too large", id="deep"),
        pytest.param("#" * 300_000, "256 KiB at most", id="long"),
    ],
)
def test_load_policy_reports_error_with_file_and_line(load_text, text, message):
    with pytest.raises(PolicyError, match=message):
        load_text(text)


def test_load_policy_validates_mapping_like_file():
    with pytest.raises(PolicyError, match='policy: unknown key "extend"'):
        load_policy({"extend": "o1"})


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("model.layers.*.mlp.up_proj", True),
        ("model.layers.1?", True),
        ("**.up_proj", True),
        ("model.**.mlp.*_proj.weight", True),
        ("**", True),
        ("model.*.up_proj", False),
        ("*.mlp", False),
        ("up_proj", False),
        ("model.layers.1", False),
    ],
)
def test_matches_glob_respects_name_components(pattern, expected):
    assert globs.matches_glob(pattern, "model.layers.12.mlp.up_proj.weight") == expected
