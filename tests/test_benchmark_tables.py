"""The speed tables are written from their result files."""

from benchmarks import results


def test_documented_tables_equal_their_result_files():
    assert results.render_document() == results.DOCUMENT_PATH.read_text()


def test_result_replaces_only_its_section_and_names_its_source():
    result = {
        "commit": "abc1234",
        "processor": "2 cores",
        "command": "make bench",
        "columns": [{"title": "Rate", "key": "rate", "format": "{rate:.1f}"}],
        "rows": [{"rate": 1.25}, {}],
        "notes": [],
    }
    document = "before\n<!-- begin speed -->\nold\n<!-- end speed -->\nafter"
    assert results.replace_section(document, "speed", results.render_result(result)) == (
        "before\n<!-- begin speed -->\nCommit abc1234, on 2 cores: `make bench`.\n\n"
        "| Rate |\n| --- |\n| 1.2 |\n|  |\n<!-- end speed -->\nafter"
    )
