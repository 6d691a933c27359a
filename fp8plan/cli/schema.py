"""`fp8plan schema`."""


def run_schema() -> None:
    """Print the JSON Schema of policy files, for editors."""
    from fp8plan.policy.json_schema import generate_json_schema

    print(generate_json_schema())
