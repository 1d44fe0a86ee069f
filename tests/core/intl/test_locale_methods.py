"""What holds for Intl and the locale methods, checked without Node."""

import pytest

DATE = "new Date('2024-03-10T07:00:00Z')"
GREENWICH = "{timeZone: 'Etc/Greenwich', timeStyle: 'long'}"
NEW_YORK = "{timeZone: 'america/new_york', timeStyle: 'long'}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("(1234567.8915).toLocaleString()", "1,234,567.892"),
        ("(1.005).toLocaleString('en', {maximumFractionDigits: 2})", "1.01"),
        ("(12345678).toLocaleString('en-IN')", "1,23,45,678"),
        ("(10n ** 21n + 1n).toLocaleString('de-DE')", "1.000.000.000.000.000.000.001"),
        ("(-5).toLocaleString('en-GB', {style: 'currency', currency: 'USD'})", "-US$5.00"),
        (
            "[999999, 1250].map(Intl.NumberFormat('en', {notation: 'compact'}).format)",
            ["1M", "1.3K"],
        ),
        ("[1000, null, [0.5]].toLocaleString('en', {style: 'percent'})", "100,000%,,50%"),
        (f"{DATE}.toLocaleString()", "3/10/2024, 7:00:00 AM"),
        (f"{DATE}.toLocaleString('sv-SE')", "2024-03-10 07:00:00"),
        (f"{DATE}.toLocaleDateString('en-CA', {{timeZone: 'Pacific/Honolulu'}})", "2024-03-09"),
        (f"{DATE}.toLocaleTimeString('en-US', {NEW_YORK})", "3:00:00 AM EDT"),
        (f"new Date({DATE} - 1).toLocaleTimeString('en-US', {NEW_YORK})", "1:59:59 AM EST"),
        (f"{DATE}.toLocaleTimeString('en', {GREENWICH})", "7:00:00 AM GMT"),
        ("new Date(NaN).toLocaleDateString()", "Invalid Date"),
        ("Intl.DateTimeFormat().resolvedOptions().timeZone", "UTC"),
        ("['f', 'É', 'E', 'e'].sort((a, b) => a.localeCompare(b)).join('')", "eEÉf"),
        ("['v10', 'v9'].sort(new Intl.Collator('en', {numeric: true}).compare)", ["v9", "v10"]),
        ("'Straße'.localeCompare('STRASSE', 'de', {sensitivity: 'base'})", 0),
        ("'a ก'.localeCompare('b ข')", -1),
    ],
)
def test_answers(run, source, expected):
    assert run(f"return {source}").value == expected


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("(1).toLocaleString('tr-TR')", "Use one of en-US"),
        ("(1).toLocaleString({style: 'percent'})", "the options second"),
        ("'i'.toLocaleUpperCase('tr')", "Use one of en-US"),
        ("(1).toLocaleString('en', {style: 'unit', unit: 'byte'})", "append the unit"),
        ("(1).toLocaleString('en', {style: 'currency', currency: 'XAU'})", "add the code"),
        ("(1).toLocaleString('en', {maximumFractionDigits: NaN})", "Use 0 to 20"),
        (f"{DATE}.toLocaleString('en', {{era: 'long'}})", "Leave it out"),
        (f"{DATE}.toLocaleString('en', {{timeZone: '../zones'}})", "Use an IANA name"),
        (f"{DATE}.toLocaleString('en', {{timeZone: 'Asia/Tokyo@2024'}})", "Use an IANA name"),
        (f"{DATE}.toLocaleString('en', {{timeZone: '\\ud800'}})", "Use an IANA name"),
        (f"{DATE}.toLocaleString('en', {{timeZone: 'x'.repeat(1e6)}})", "Use an IANA name"),
        ("new Date(8e15).toLocaleString('en', {timeZone: 'Asia/Tokyo'})", 'Use timeZone: "UTC"'),
        ("new Intl.DateTimeFormat().formatRange(0, 1)", "Use format()"),
        ("'ก'.localeCompare('ข')", "Compare code units"),
        ("new Intl.Segmenter()", "Use [...text]"),
    ],
)
def test_a_refusal_says_what_to_write(run, source, advice):
    caught = "return error instanceof RangeError && error.message.toWellFormed()"
    assert advice in run(f"try {{ {source} }} catch (error) {{ {caught} }}").value


def test_options_are_read_again_after_they_change(run):
    source = """
        const options = {maximumFractionDigits: 1};
        const before = (1.26).toLocaleString("en", options);
        options.maximumFractionDigits = 0;
        return [before, (1.26).toLocaleString("en", options)];
    """
    assert run(source).value == ["1.3", "1"]
