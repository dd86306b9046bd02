"""A user's data, read as the command says, and otherwise as the model's earlier data was."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

from layerkeep.apps.classifier.folder.manifest import Manifest, TableLayout, Version
from layerkeep.data.examples import Examples
from layerkeep.data.readers.columns import Columns
from layerkeep.data.readers.sources import read_test_split, read_training_split
from layerkeep.data.readers.unlabelled import read_inputs
from layerkeep.system.errors import LayerkeepError, warn

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DataReader:
    given: TableLayout = TableLayout()  # noqa: RUF009 (it is frozen)
    data_dir: Path | None = None
    usual: TableLayout = TableLayout()  # noqa: RUF009

    @classmethod
    def of(
        cls, inputs: list[str] | None, label: str | None, separator: str | None, data_dir: Path | None
    ) -> Self:
        layout = TableLayout(input_columns=tuple(inputs or ()), label_column=label, label_separator=separator)
        return cls(layout, data_dir)

    def for_model(self, manifest: Manifest, version: Version | None = None) -> Self:
        return replace(self, usual=manifest.layout(version))

    def training(self, source: str) -> Examples:
        return read_training_split(source, self._columns, self.data_dir)

    def checks(self, source: str) -> Examples:
        """The test split where there is one, since `learn` takes the training split of the same source."""
        if test := read_test_split(source, self._columns):
            _log.info("Using the test split of %s.", source)
        return test or self.training(source)

    def inputs(self, source: str, kind: Literal["image", "text"], keep_others: bool = False) -> Examples:
        return read_inputs(source, kind, self.given.input_columns, keep_others, self.usual.input_columns)

    def checks_or_inputs(self, source: str, kind: Literal["image", "text"]) -> Examples:
        try:
            return self.checks(source)
        except LayerkeepError as error:
            if self.given.label_column or self.given.label_separator:
                raise
            examples = self.inputs(source, kind)
            if examples.count > 1:  # nobody expects a label on one photo or text
                warn(f"Comparing without labels, since none could be read. {error}")
            return examples

    @property
    def _columns(self) -> Columns:
        given, usual = self.given, self.usual
        return Columns(
            given.input_columns,
            given.label_column,
            label_separator=usual.label_separator if given.label_separator is None else given.label_separator,
            usual_inputs=usual.input_columns,
            usual_label=usual.label_column,
        )
