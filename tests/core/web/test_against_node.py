"""Generated expressions give what they give in Node. CODEMODE_SEED picks other ones."""

import os
import random
from json import dumps as js

import pytest
from node import differences

CASES = 1000
PIECES = [*"abZ09 +&=%?#/\\:@.-_~!*'(\t\n\0éßİ中😀\ufeff\ud800", "%41", "%C3%A9", "%ff", "e\u0301"]
ENCODINGS = ["utf8", "hex", "base64", "base64url", "latin1", "ascii", "utf16le"]
URL_PARTS = ["protocol", "username", "password", "host", "hostname", "port", "pathname", "search"]
URL_PARTS += ["hash", "href", "origin"]


class Generator(random.Random):
    def pick(self, *choices):
        return self.choice(choices)

    def text(self, pieces=PIECES):
        return "".join(self.choices(pieces, k=self.randrange(8)))

    def octets(self):
        common = [0, 0x41, 0x7F, 0x80, 0xA9, 0xBB, 0xBF, 0xC3, 0xD8, 0xDC, 0xE2, 0xEF, 0xF0, 0xFF]
        return self.choices(common, k=self.randrange(10))

    def address(self):
        return "".join([
            self.pick("https://", "HTTP://", "ftp://", "ws://", "s3://", "file:///", "//", ""),
            self.pick("", "", "ada@", "me:p w@"),
            self.pick("Example.com", "bücher.de", "0x7f.1", "[::1]", "中.cn", "a b", "_a..b"),
            self.pick("", "", ":443", ":80", ":8080", ":99999"),
            self.pick("", "/", "/a/../b/./", "/%2e%2E/"),
            self.pick("", "/" + self.text()),
        ])  # fmt: skip

    def urls(self):
        url = f"new URL({js(self.address())}{self.pick('', ', `https://h.org/a/b?q#f`')})"
        part, value = self.pick(
            ("hash", self.text()), ("search", self.text()), ("pathname", self.text()),
            ("username", self.text()), ("port", self.pick("", "443", "81", "x")),
            ("hostname", self.pick("é.fr", "a b")), ("protocol", self.pick("http", "wss:", "x")),
            ("href", self.address()),
        )  # fmt: skip
        change = self.pick("", f"u.{part} = {js(value)}", f"p.append('k', {js(self.text())})")
        read = f"[{js(URL_PARTS)}.map((part) => u[part]), p.size]"
        return f"{{ const u = {url}, p = u.searchParams; {change}; {read} }}"

    def queries(self):
        # Node 20 garbles a field that has both a bad escape and a character outside ASCII.
        pieces = self.pick([p for p in PIECES if p.isascii()], [p for p in PIECES if p[0] != "%"])
        query, name, value = (
            js(f"a=1&{self.text(pieces)}&a=2"),
            js(self.pick("a", "b")),
            self.text(),
        )
        init = self.pick(query, f"{{b: {js(value)}, a: [1, 2], c: null}}", f"[[{query}, 1]]")
        method = self.pick("set", "append", "delete", "has", "get", "getAll", "sort")
        call = f"p.{method}({name}, {js(self.pick('1', value))})"
        return f"{{ const p = new URLSearchParams({init}); [{call}, [...p], `${{p}}`] }}"

    def encodings(self):
        text, octets, encoding = js(self.text()), self.octets(), js(self.choice(ENCODINGS))
        decoder = self.pick("utf-8", "utf-16le", "utf-16be")
        flags = js({"fatal": self.random() < 0.3, "ignoreBOM": self.random() < 0.3})
        return self.pick(
            f"new TextEncoder().encode({text})",
            f"new TextEncoder().encodeInto({text}, new Uint8Array(5))",
            f"new TextDecoder('{decoder}', {flags}).decode(new Uint8Array({octets}))",
            f"{{ const d = new TextDecoder(); {octets}.map((byte) => "
            "d.decode(Uint8Array.of(byte), {stream: true})).join('') + d.decode() }",
            f"Buffer.from({js(self.text([*'aF09+/-_ é', 'QUJD']) + '=')}, {encoding})",
            f"[Buffer.from({text}), Buffer.byteLength({text}, {encoding})]",
            f"Buffer.from({octets}).toString({encoding})",
            f"btoa({text})",
            f"atob({js(self.text([*'aF09+/ ', 'QUJD', 'QQ']))})",
        )

    def buffers(self):
        a, b, c = (self.randrange(-2, 9) for _ in range(3))
        number = self.pick("UInt8", "Int16LE", "UInt32BE", "Int32LE", "FloatBE")
        other = f"Buffer.from({self.octets()})"
        call = self.pick(
            f"slice({a}, {b}).fill(1)", f"toString('hex', {a}, {b})", f"indexOf('A', {a})",
            f"lastIndexOf(0x80, {a})", "includes('é')", f"compare({other})", f"equals({other})",
            f"write('aé😀', {a})", f"fill('xé', {a}, {b})", f"copy(b, {a}, {b}, {c})",
            f"read{number}({a})", f"write{number}({self.pick(-1, 200, 70000)}, {a})",
            f"constructor.concat([b, {other}], {abs(a)})",
        )  # fmt: skip
        return f"{{ const b = Buffer.from({self.octets()}); [b.{call}, b] }}"

    def numbers(self):
        number = self.pick(
            round(self.uniform(-1000, 1000), self.randrange(4)),
            self.randrange(-999, 999) / 8,
            self.random() * 10.0 ** self.randrange(-25, 25),
        )
        digits, radix = self.randrange(1, 12), self.pick(2, 8, 10, 16)
        text = js(self.text([*"0119.e-+ x_,", "0x", "Infinity"]))
        return self.pick(
            f"({number}).toFixed({digits - 1})", f"({number}).toPrecision({digits})",
            f"({number}).toExponential({digits - 1})", f"Math.round({number})",
            f"({self.random()}).toString(36).slice(2, 10)",
            f"({self.randrange(2**53)}).toString(36)",
            f"({number}).toString({radix})",
            f"[Number({text}), parseFloat({text}), parseInt({text})]",
        )  # fmt: skip

    def date_text(self):
        y, m, d = self.pick(2024, 1999, 1969), self.randrange(1, 14), self.randrange(1, 33)
        name = self.pick("Jan", "February", "sep", "Sept.", "DEC")
        day = self.pick(
            *[f"{y}-{m:02}-{d:02}"] * 4, f"{y}-{m}-{d}", f"{y}/{m:02}/{d:02}", f"{m}/{d}/{y}",
            f"{m}/{d}/{y % 100}", f"{d}.{m}.{y}", f"{m:02}-{d:02}-{y}", f"{name} {d}, {y}",
            f"Tue, {d:02} {name} {y}", f"{d}-{name}-{y}", f"Mon, {name} {d}th {y}", f"{name} {y}",
            f"{y}-{m:02}", f"{y}", f"{y}{m:02}{d:02}", f"{name} {d}", f"Q{m} {y}", f"{y}-W{d:02}",
            f"{d}/{name}/{y}", "1705314600", "n/a", "", f"+00{y}-{m:02}-{d:02}", f"order {d}",
        )  # fmt: skip
        h, minute = self.pick(0, 9, 12, 13, 24, 25), self.pick("00", "00", "30", "60")
        time = self.pick(f"{h}:{minute}", f"{h:02}:{minute}", f"{h:02}:{minute}:00", f"{h:02}")
        time += self.pick("", "", "", ".5", ".123456", ",123", " AM", " pm", "PM", "\u202fPM")
        zone = self.pick(
            "", "", "Z", "z", "+05:30", "-0800", "+02", " +0100", " UTC", " GMT", " EST", " PDT",
            " CET", " GMT+2", " GMT-0500 (Eastern Standard Time)", " ", "Z[UTC]",
        )  # fmt: skip
        return day + self.pick(
            "", *(gap + time + zone for gap in ("T", "T", " ", " ", ", ", " at "))
        )

    def dates(self):
        date = f"new Date({self.randrange(-(10**14), 10**14) // self.pick(1, 100)})"
        method = self.pick("toString", "toUTCString", "toDateString", "toTimeString", "toISOString")
        fields = ", ".join(str(self.randrange(-40, 140)) for _ in range(self.randrange(2, 7)))
        return self.pick(
            *[f"Date.parse({js(self.date_text())})", f"new Date({js(self.date_text())})"] * 3,
            f"[{date}.{method}(), Date.parse({date}.{method}())]",
            f"[new Date({fields}), {date}.setMonth({fields}), {date}.getDay()]",
        )

    def strings(self):
        text = js(self.text() + self.text())
        pattern = self.pick(
            r"/\p{L}+/gu", r"/(?<first>\w)(?=\W)/g", r"/(?<![a-z])\d/g", r"/\s+|\b/g", "/^.|.$/gms",
            r"/[\p{L}--[a-z]]/gv", "/(a)|(é)/gid", r"/\p{Script=Han}|\p{Emoji}/gu", "/[^a]*?/gy",
        )  # fmt: skip
        keys = [self.randrange(4) for _ in range(self.randrange(40))]
        return self.pick(
            f"{text}.replace({pattern}, '[$&$1$<first>$$]')", f"{text}.split({pattern})",
            f"[...{text}.matchAll({pattern})].map((m) => [m, m.index, m.groups, m.indices])",
            f"[{text}.toUpperCase(), {text}.toLowerCase(), {text}.trim()]",
            f"[{text}.normalize(), {text}.normalize('NFKD')]",
            f"[encodeURI({text}), escape({text})]", f"decodeURIComponent({text})",
            f"[...{text}].sort()", f"{keys}.map((k, i) => [k, i]).sort((a, b) => a[0] - b[0])",
        )  # fmt: skip


@pytest.mark.parametrize(
    "kind", ["urls", "queries", "encodings", "buffers", "numbers", "dates", "strings"]
)
def test_generated_expressions(run, kind):
    generate = getattr(Generator(os.environ.get("CODEMODE_SEED", "0")), kind)
    assert differences(run, (generate() for _ in range(CASES))) == []


def test_a_difference_is_noticed(run):
    assert len(differences(run, ["typeof tools", "1 + 1", "ALL_TOOLS.length"])) == 2
