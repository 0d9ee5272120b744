"""Parsing watchlists from CSV files, workbooks, directories and zip archives, without a server."""

import csv
import io
import zipfile
from datetime import UTC, date, datetime

import openpyxl
import pytest

from standoff import NEVER, InvalidArgumentError
from standoff.watchlist.dates import parse_expiry
from standoff.watchlist.rows import WatchlistOptions
from standoff.watchlist.sources import read_watchlist
from tests.support import assert_raises_reason

CANONICAL_CSV = "id,image,note\n007,photos/a.pgm,Zoë\n김,photos/é.pgm,\n"
CONTENT_VARIANTS = {
    "clean": CANONICAL_CSV,
    "header case": CANONICAL_CSV.replace("id,image", " ID , Image Path"),
    "office headers": CANONICAL_CSV.replace("id,image", "Employee ID,Photo 1"),
    "title and blank rows": f"Staff, spring,\n\n{CANONICAL_CSV},,\n\n",
    "repeated header": CANONICAL_CSV.replace("\n김", "\nid,image,note\n김"),
    "blank first column": "".join(f",{line}\n" for line in CANONICAL_CSV.splitlines()),
    "pasted spaces": CANONICAL_CSV.replace("007", "\u200b007\xa0"),
    "Windows paths": CANONICAL_CSV.replace("/", "\\"),
    "decomposed accents": CANONICAL_CSV.replace("é", "e\u0301"),
}


def make_workbook(**sheets):
    workbook, stream = openpyxl.Workbook(), io.BytesIO()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in csv.reader(rows.splitlines()) if isinstance(rows, str) else rows:
            sheet.append(row)
    workbook.save(stream)
    return stream.getvalue()


FILE_FORMATS = {
    "plain.csv": str.encode,
    "BOM and CRLF.csv": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 and tabs.txt": lambda text: text.replace(",", "\t").encode("utf-16"),
    "semicolons.csv": lambda text: text.replace(",", ";").encode(),
    "workbook.xlsx": lambda text: make_workbook(Cover="Prepared by the office", Staff=text),
}


@pytest.fixture
def read_rows(tmp_path):
    (tmp_path / "photos").mkdir()
    for filename in "aé":
        (tmp_path / "photos" / f"{filename}.pgm").write_bytes(filename.encode())

    def write_and_read(data, filename="list.csv", **options):
        (tmp_path / filename).write_bytes(data.encode() if isinstance(data, str) else data)
        return read_watchlist(tmp_path / filename, WatchlistOptions(**options)).rows

    return write_and_read


@pytest.mark.parametrize("filename", FILE_FORMATS)
@pytest.mark.parametrize("variant", CONTENT_VARIANTS)
def test_watchlist_variants_parse_like_canonical_csv(read_rows, variant, filename):
    rows = read_rows(FILE_FORMATS[filename](CONTENT_VARIANTS[variant]), filename)
    assert [
        (row.subject_id, row.read_image().decode(), row.metadata, row.error) for row in rows
    ] == [
        ("007", "a", {"note": "Zoë"}, ""),
        ("김", "é", {"note": ""}, ""),
    ]


@pytest.mark.parametrize(
    ("filename", "data", "message_pattern"),
    [
        ("list.csv", "Our staff\nNom;Cliché\na;b\n", "'Nom', 'Cliché'.*--id-column"),
        (
            "list.csv",
            "Staff No,Employee ID,Photo\n1,2,a\n",
            "both match; choose one with --id-column",
        ),
        ("list.csv", "id,image\né,a\n".encode("cp1252"), "--encoding"),
        ("list.csv", "id,image\n", "no photos"),
        ("list.csv", "", "empty"),
        ("list.xlsx", make_workbook(Staff=CANONICAL_CSV, Leavers=CANONICAL_CSV), "--sheet"),
        ("list.xlsx", make_workbook(Staff=CANONICAL_CSV)[:-50], "not a valid"),
        ("list.xls", b"\xd0\xcf", "as .xlsx or CSV"),
    ],
    ids=range(8),
)
def test_invalid_watchlist_error_states_cause(read_rows, filename, data, message_pattern):
    with assert_raises_reason(InvalidArgumentError, match=message_pattern):
        read_rows(data, filename)


def test_columns_and_sheet_can_be_selected_by_name(read_rows):
    data = make_workbook(
        Staff="Nom,Face,Profil,Fin\n1,a.jpg,b.jpg,2090-01-02T00:00Z", Leavers=CANONICAL_CSV
    )
    column_options = {
        "id_column": "nom",
        "image_columns": ["Face", "Profil"],
        "expiry_column": "Fin",
    }
    rows = read_rows(data, "list.xlsx", sheet="Staff", **column_options)
    expiry = datetime(2090, 1, 2, tzinfo=UTC)
    assert [(row.subject_id, row.image, row.expires_at) for row in rows] == [
        ("1", "a.jpg", expiry),
        ("1", "b.jpg", expiry),
    ]


def test_numbered_photo_columns_pair_with_box_columns(read_rows):
    rows = read_rows(
        "ID,Photo,Box,Photo 2,Photo #3,Box 3,Height\n1,a.jpg,1 2 3 4,,c.jpg,5;6;7;8,180\n"
    )
    assert [(row.image, row.box, row.metadata) for row in rows] == [
        ("a.jpg", (1, 2, 3, 4), {"Height": "180"}),
        ("c.jpg", (5, 6, 7, 8), {"Height": "180"}),
    ]
    assert read_rows("id;photo;x;y;width;height\n1;a.jpg;1,5;2;3;4\n")[0].box == (1.5, 2, 3, 4)
    assert "four numbers" in read_rows("id,photo,box\n1,a.jpg,1 2 3\n")[0].error


def test_workbook_cells_use_their_number_format(read_rows):
    workbook, stream = openpyxl.Workbook(), io.BytesIO()
    workbook.active.append(["id", "photo", "expires"])
    for number, number_format in [(7, "000"), (1234, '"E"-000'), (8.0, "General"), (10**16, "0")]:
        workbook.active.append([number, "a.jpg", date(2090, 1, 2)])
        workbook.active.cell(workbook.active.max_row, 1).number_format = number_format
    workbook.save(stream)
    *rows, rounded = read_rows(stream.getvalue(), "list.xlsx")
    assert [row.subject_id for row in rows] == ["007", "E-1234", "8"]
    assert rows[0].expires_at == datetime(2090, 1, 2, 23, 59, 59).astimezone()
    assert "rounded" in rounded.error


@pytest.mark.parametrize("next_cell", ["Day", '"Day"', 'Day"'])
def test_unclosed_quote_invalidates_only_its_line(read_rows, next_cell):
    rows = read_rows(f'id,image,team\n1,a.jpg,"Day\n2,b.jpg,{next_cell}\n3,c.jpg,"Two,\nlines"\n')
    assert [(row.location, row.subject_id, row.error) for row in rows] == [
        ("line 2", "1", "a quote is not closed"),
        ("line 3", "2", ""),
        ("line 4", "3", ""),
    ]


@pytest.mark.parametrize(
    "text", ["2030-03-25", "2030/3/25", "25/03/2030", "3/25/2030", "25.03.2030", "25 March 2030"]
)
def test_date_without_time_expires_at_end_of_day(text):
    assert parse_expiry(text, None) == datetime(2030, 3, 25, 23, 59, 59).astimezone()


def test_expiry_parses_time_date_order_and_never():
    assert parse_expiry("2030-01-02 08:30Z", "dmy") == datetime(2030, 1, 2, 8, 30, tzinfo=UTC)
    assert [parse_expiry("01/02/2030", order).astimezone().month for order in ("dmy", "mdy")] == [
        2,
        1,
    ]
    assert {parse_expiry(text, None) for text in ("", "Never", "31.12.9999")} == {NEVER}


@pytest.mark.parametrize(
    "text", ["01/02/2030", "12/31/99", "March 2030", "47484", "soon", "1899-12-30", "2030-13-01"]
)
def test_ambiguous_or_invalid_date_is_rejected(text):
    with pytest.raises(ValueError, match=text):
        parse_expiry(text, None)


def write_file_tree(tmp_path, paths, zipped):
    if zipped:
        with zipfile.ZipFile(tmp_path / "people.zip", "w") as archive:
            for name in paths.split():
                archive.writestr(name, "")
        return tmp_path / "people.zip"
    for name in paths.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("paths", "zipped", "layout", "expected_ids"),
    [
        ("a.jpg b.HEIC .DS_Store README.txt", False, None, "a b"),
        ("a/1.jpg a/more/2.jpg b/1.jpg logo.png", False, None, "a a b"),
        ("a/1.jpg a/2.jpg", False, None, "a a"),
        ("a.jpg b.jpg old/c.jpg", False, "flat", "a b"),
        ("a.jpg b.jpg", True, None, "a b"),
        ("flat/a.jpg flat/b.jpg __MACOSX/flat/._a.jpg", True, None, "a b"),
        ("README.txt people/a/1.jpg people/b/1.jpg", True, None, "a b"),
        ("docs/README.txt home/people/a/1.jpg home/people/b/1.jpg", True, None, "a b"),
        ("people/a/1.jpg people/a/2.jpg", True, None, "a a"),
        ("a/1.jpg a/2.jpg", True, "folders", "a a"),
        ("home/flat/a.jpg home/flat/b.jpg", True, "flat", "a b"),
    ],
)
def test_layout_determines_subject_ids(tmp_path, paths, zipped, layout, expected_ids):
    rows = read_watchlist(
        write_file_tree(tmp_path, paths, zipped), WatchlistOptions(layout=layout)
    ).rows
    assert [row.subject_id for row in rows if not row.error] == expected_ids.split()


@pytest.mark.parametrize("paths", ["a.jpg b.jpg old/c.jpg", "people/a/1.jpg people/b/1.jpg x.csv"])
def test_ambiguous_layout_is_rejected(tmp_path, paths):
    with assert_raises_reason(InvalidArgumentError, match="--layout"):
        read_watchlist(write_file_tree(tmp_path, paths, zipped=False), WatchlistOptions())
