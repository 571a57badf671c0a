"""The input schema: how the input is parsed. It is inferred once, and saved with the model."""

import json
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from beam_epca.formats import INPUT_FORMATS
from beam_epca.settings import DELIMITERS, ReadSettings

# The `InputSchema` attributes that name an input field with a special role.
ROLE_FIELDS = (
    "id_column",
    "label_column",
    "user_column",
    "item_column",
    "weight_column",
    "list_column",
    "values_column",
)
# The containers in which each line is parsed independently of the start of its file.
LINE_CONTAINERS = ("text", "jsonl", "log")
CONTAINER_DESCRIPTIONS = {"jsonl": "JSON Lines", "log": "access log", "mtx": "MatrixMarket"}


@dataclass(frozen=True)
class InputSchema:
    """Everything that a parser needs to convert lines or records to `Rows`.

    A "field" is a named part of an input record, and a "column" is a column of the resulting
    matrix. The `*_column` attributes name fields, like the settings that they correspond to.

    Attributes:
        format: What a line or record represents: "visits" (a list of ids), "svmlight" (id:value
            pairs), "sparse" (ids with values, in another container than "text"), "table" (a value
            for each column) or "events" (one user and one item).
        container: How the input is stored: "text", "jsonl", "log" (a web server's access log),
            "mtx" (MatrixMarket), "parquet" or Python "objects".
        counts: Whether a repeated id is counted each time, instead of once.

        encoding: The character encoding of text.
        delimiter: The separator between the ids or fields of a line.
        skip_lines: The number of lines to skip at the start of each file.
        preamble_lines: Lines that are skipped if they occur at the start of a file.
        multiline: Whether quoted fields contain line breaks, so that a file cannot be split at an
            arbitrary line.

        guessed_delimiter: Whether `delimiter` was inferred instead of set by the user. If so, a
            line that appears to use another delimiter is rejected.
        has_id: Whether a line starts with a row id.
        has_label: Whether a line has a label, after the row id if there is one.
        prefix_delimiters: The delimiter that ends each prefix field of a visit line: the row id,
            the label, then the skipped fields.
        spmf: Whether lines contain SPMF's markers, which are not ids.
        labels: The only labels that a visit line may have, or None if they are unknown.
        first_id_kind: How inference classified the first id of a line, to compare with new input.
            "site" is an ordinary id.

        header: The names in a text table's header. Without one, fields are named 1, 2, 3, ...
        decimal: The decimal mark. Empty if no number in the sample had one.
        fields: The names of all fields, in input order.
        columns: The fields that contain the values of the matrix.
        ignored_fields: The fields that are not read.
        vector_length: The number of values per row if columns are identified by position, or 0 if
            they are identified by name.
        column_positions: The 1-based positions of `columns` among those values. Empty if they are
            1 to `vector_length`.
        skipped_field_count: The number of fields that are skipped before those values.
        id_column: The field that contains the row id.
        label_column: The field that contains the label.
        user_column: The field that contains an event's user, which becomes the row id.
        item_column: The field that contains an event's item, which becomes the column name.
        weight_column: The field that contains an event's value.
        list_column: The field that contains a row's ids, its vector, or its ids with values.
        values_column: The field that contains the values, if `list_column` has only the ids.
        item_pattern: The regular expression whose first group is an event's item.
        passthrough: The fields that are copied to the scores, each with its output type.
        transpose: Whether the columns of a MatrixMarket file are the rows.
        time_column: The field that contains the event time. Only a stream reads it.
        zero_based: Whether ids are 0-based column indices, which parsing converts to 1-based.
    """

    format: str = "visits"
    container: str = "text"
    counts: bool = False

    encoding: str = "utf-8"
    delimiter: str = " "
    skip_lines: int = 0
    preamble_lines: tuple[str, ...] = ()
    multiline: bool = False

    guessed_delimiter: bool = True
    has_id: bool = False
    has_label: bool = False
    prefix_delimiters: tuple[str, ...] = ()
    spmf: bool = False
    labels: tuple[str, ...] | None = None
    first_id_kind: str = "site"

    header: tuple[str, ...] = ()
    decimal: str = ""
    fields: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    ignored_fields: tuple[str, ...] = ()
    vector_length: int = 0
    column_positions: tuple[int, ...] = ()
    skipped_field_count: int = 0
    id_column: str | None = None
    label_column: str | None = None
    user_column: str | None = None
    item_column: str | None = None
    weight_column: str | None = None
    list_column: str | None = None
    values_column: str | None = None
    item_pattern: str | None = None
    passthrough: tuple[pa.Field, ...] = ()
    transpose: bool = False
    time_column: str | None = None
    zero_based: bool = False

    @classmethod
    def from_settings(cls, settings: ReadSettings) -> "InputSchema":
        """Return the schema of visit lines for `settings`, with defaults for the unset ones."""
        delimiter = settings.delimiter or cls.delimiter
        has_id = bool(settings.has_id)
        has_label = bool(settings.has_label)
        prefix_field_count = int(has_id) + int(has_label) + (settings.skip_fields or 0)
        return cls(
            counts=bool(settings.counts),
            encoding=settings.encoding or cls.encoding,
            delimiter=delimiter,
            skip_lines=settings.skip_lines or 0,
            multiline=bool(settings.multiline),
            guessed_delimiter=settings.delimiter is None,
            has_id=has_id,
            has_label=has_label,
            prefix_delimiters=(settings.lead_delimiter or delimiter,) * prefix_field_count,
            spmf=bool(settings.spmf),
        )

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "InputSchema":
        """Return the schema that `to_json` serialized. A missing key takes its default."""
        if saved.get("container", cls.container) == "text":
            # Release 0.2.1 stored labels and header names in NFD form on pyarrow 24 or older.
            saved = json.loads(unicodedata.normalize("NFC", json.dumps(saved, ensure_ascii=False)))
        stored = cls().to_json() | saved
        return cls(
            format=stored["format"],
            container=stored["container"],
            counts=stored["counts"],
            encoding=stored["encoding"],
            delimiter=stored["delimiter"],
            skip_lines=stored["skip_lines"],
            preamble_lines=tuple(stored["titles"]),
            multiline=stored["multiline"],
            guessed_delimiter=stored["guessed_delimiter"],
            has_id=stored["has_id"],
            has_label=stored["has_label"],
            prefix_delimiters=tuple(stored["leads"]),
            spmf=stored["spmf"],
            labels=None if stored["labels"] is None else tuple(stored["labels"]),
            first_id_kind=stored["first_site"],
            header=tuple(stored["header"]),
            decimal=stored["decimal"],
            fields=tuple(stored["fields"]),
            columns=tuple(stored["columns"]),
            ignored_fields=tuple(stored["left_out"]),
            vector_length=stored["width"],
            column_positions=tuple(stored["places"]),
            skipped_field_count=stored["skipped"],
            id_column=stored["id_column"],
            label_column=stored["label_column"],
            user_column=stored["user_column"],
            item_column=stored["item_column"],
            weight_column=stored["weight_column"],
            list_column=stored["list_column"],
            time_column=stored["time_column"],
            values_column=stored.get("values_column"),
            item_pattern=stored.get("item_pattern"),
            passthrough=tuple(
                pa.field(name, _parse_type(type_name))
                for name, type_name in stored.get("passthrough", {}).items()
            ),
            transpose=stored.get("transpose", False),
            zero_based=stored.get("zero_based", False),
        )

    def to_json(self) -> dict[str, Any]:
        """Return the `layout` object of model.json and summary.json.

        The keys are part of the stored format. Those that differ from the attribute's name are
        "titles", "leads", "first_site", "left_out", "width", "places" and "skipped".
        """
        stored: dict[str, Any] = {
            "format": self.format,
            "container": self.container,
            "counts": self.counts,
            "encoding": self.encoding,
            "delimiter": self.delimiter,
            "skip_lines": self.skip_lines,
            "titles": self.preamble_lines,
            "multiline": self.multiline,
            "guessed_delimiter": self.guessed_delimiter,
            "has_id": self.has_id,
            "has_label": self.has_label,
            "leads": self.prefix_delimiters,
            "spmf": self.spmf,
            "labels": self.labels,
            "first_site": self.first_id_kind,
            "header": self.header,
            "decimal": self.decimal,
            "fields": self.fields,
            "columns": self.columns,
            "left_out": self.ignored_fields,
            "width": self.vector_length,
            "places": self.column_positions,
            "skipped": self.skipped_field_count,
            "id_column": self.id_column,
            "label_column": self.label_column,
            "user_column": self.user_column,
            "item_column": self.item_column,
            "weight_column": self.weight_column,
            "list_column": self.list_column,
            "time_column": self.time_column,
        }
        optional_entries = {
            "values_column": self.values_column,
            "item_pattern": self.item_pattern,
            "passthrough": {field.name: str(field.type) for field in self.passthrough},
            "transpose": self.transpose,
            "zero_based": self.zero_based,
        }
        return stored | {key: value for key, value in optional_entries.items() if value}

    @property
    def skip_fields(self) -> int:
        """The number of prefix fields of a visit line that are neither the row id nor the label."""
        return max(len(self.prefix_delimiters) - int(self.has_id) - int(self.has_label), 0)

    @property
    def used_fields(self) -> list[str]:
        """The distinct fields that a parser must read, with `columns` last."""
        role_fields = filter(None, [getattr(self, role) for role in (*ROLE_FIELDS, "time_column")])
        return list(dict.fromkeys([*role_fields, *self.passthrough_names, *self.columns]))

    @property
    def passthrough_names(self) -> list[str]:
        return [field.name for field in self.passthrough]

    @property
    def may_skip_events(self) -> bool:
        """Whether a valid event can lack a user or a matching item, and is then only counted."""
        return bool(self.item_pattern) or self.container == "log"

    @property
    def sums_events(self) -> bool:
        """Whether the events of one user and item are summed."""
        return self.counts or bool(self.weight_column)

    @property
    def has_non_binary_values(self) -> bool:
        """Whether matrix entries can take values other than 0 and 1."""
        return INPUT_FORMATS[self.format].has_values or self.sums_events

    @property
    def value_semantics(self) -> str:
        """What a matrix entry represents, as a noun phrase for messages.

        Rows of two schemas can be combined in one matrix only if this is equal.
        """
        if self.format == "table":
            return "a table's measurements"
        if INPUT_FORMATS[self.format].has_values or self.weight_column:
            return "ids with values"
        return "counts of ids" if self.counts else "ids that count once"

    def with_time_column(self, column: str | None) -> "InputSchema":
        """Return this schema with `time_column` set, from a field's name or 1-based position."""
        if column is not None and column not in self.fields:
            column = self.fields[int(column) - 1]
        return replace(self, time_column=column)

    def drop_field_lists(self) -> "InputSchema":
        """Return this schema without the per-field lists, which only parsing needs.

        The first header name is retained, to record that there is a header.
        """
        return replace(self, fields=(), columns=(), column_positions=(), header=self.header[:1])

    def describe(self) -> str:
        """Return a one-line description for users, such as "table: parquet, id in column key"."""
        if self.container == "text" and self.format not in ("table", "events"):
            phrases = self._describe_id_lines()
        else:
            phrases = self._describe_records()
        if self.item_pattern:
            phrases.append(f"item pattern {self.item_pattern}")
        if self.transpose:
            phrases.append("transposed")
        if self.zero_based:
            phrases.append("column indices from 0")
        if self.counts:
            phrases.append("repeats counted")
        return f"{self.format}: {', '.join(phrases)}"

    def _describe_id_lines(self) -> list[str]:
        line_parts = []
        if self.has_id:
            line_parts.append("a row id")
        if self.has_label and self.format == "visits":
            line_parts.append("a label")
        if self.skip_fields:
            line_parts.append(f"{self.skip_fields} skipped")
        if self.format == "visits":
            line_parts.append(f"ids separated by {get_delimiter_name(self.delimiter)}")
        else:
            line_parts.append("id:value pairs")
        phrases = [", then ".join(line_parts)]
        if self.spmf:
            phrases.append("SPMF markers")
        return phrases

    def _describe_records(self) -> list[str]:
        if self.container == "text":
            phrases = [
                f"fields separated by {get_delimiter_name(self.delimiter)}",
                "a header" if self.header else "no header",
            ]
            if self.decimal == ",":
                phrases.append("decimal commas")
        else:
            phrases = [CONTAINER_DESCRIPTIONS.get(self.container, self.container)]
        for role in ROLE_FIELDS:
            field_name = getattr(self, role)
            if field_name:
                phrases.append(f"{role.removesuffix('_column')} in column {field_name}")
        return phrases


def get_delimiter_name(delimiter: str) -> str:
    """Return the name of `delimiter` in messages, such as "tab", or its `repr` if it has none."""
    names = {character: name for name, character in DELIMITERS.items()}
    return names.get(delimiter, repr(delimiter))


def _parse_type(type_name: str) -> pa.DataType:
    """Return the Arrow type with this name, or the null type for a type that has parameters."""
    try:
        return pa.type_for_alias(type_name)
    except ValueError:
        return pa.null()
