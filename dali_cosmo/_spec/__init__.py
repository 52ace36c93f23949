"""The spec: its keys, its YAML form, and every check that needs no data file.

    spec            the public `Spec`, which wraps a checked `Schema`
    schema, keys    pydantic models of the top-level keys, and of a field's and a label's
    validation      runs those models, and words their complaints
    conflicts       finds keys that contradict each other
    yaml_file       reads and writes YAML

`values`, `axis_types` and `source_types` have the types of the keys' values. The other modules each
give one kind of value its meaning, such as `steps` for `normalize`.
"""
