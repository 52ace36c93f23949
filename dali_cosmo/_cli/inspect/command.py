"""Surveys the files that `inspect` was given, and prints their datasets or a spec for them."""

from typing import Any

from dali_cosmo._cli.inspect.guess.assemble import guess_spec
from dali_cosmo._cli.inspect.guess.printing import show_guess
from dali_cosmo._cli.inspect.listing import show_listing
from dali_cosmo._cli.inspect.survey import survey_files
from dali_cosmo._cli.terminal import show_error
from dali_cosmo._spec.schema import StorageKeys
from dali_cosmo._spec.validation import validate
from dali_cosmo._storage.stores.registry import finding_files


def run(
    arguments: list[str], storage_options: dict[str, Any], print_spec: bool, as_json: bool
) -> bool:
    """Print the listing or the spec, and return whether every file could be opened."""
    storage = validate(StorageKeys, storage_options)
    with finding_files():
        survey = survey_files(arguments, storage, by_storage=not print_spec)
        for failure in survey.failures:
            show_error(failure)
        if survey.kinds and print_spec:
            show_guess(guess_spec(survey), storage, as_json)
        elif survey.kinds:
            show_listing(survey.kinds, as_json)
    return not survey.failures
