// Runs in a cell and in Node: `answers(kind, seed, count)` gives [question, answer] pairs.

function answers(kind, seed, count) {
  const random = () => (seed = (Math.imul(seed, 1664525) + 1013904223) >>> 0) / 2 ** 32;
  const below = (limit) => Math.floor(random() * limit);
  const pick = (items) => items[below(items.length)];
  const words = (text) => text.split(" ");
  const some = (share, choices) =>
    Object.fromEntries(
      Object.entries(choices).flatMap(([name, values]) =>
        random() < share ? [[name, pick(values)]] : [],
      ),
    );
  const english = () => pick([undefined, ...words("en en-US en-GB en-CA")]);
  const locale = () =>
    random() < 0.6
      ? english()
      : pick(words("en-AU en-IN de-DE de es-ES fr-FR fr ja-JP pt-BR pt sv-SE sv zh-CN zh"));

  const number = () =>
    pick([
      () =>
        pick([
          0,
          -0,
          1,
          -1,
          NaN,
          Infinity,
          -Infinity,
          0.5,
          1.005,
          2.5,
          999.5,
          999999,
          99950,
          1e21,
          1e-7,
          1e3,
          1e6,
        ]),
      () => Number(`${pick(["", "-"])}${below(1e9)}e${below(22) - 14}`),
      () => Number(`${pick(["", "-"])}${below(1e3)}5e${below(12) - 6}`),
      () => Number(`${"9".repeat(1 + below(6))}${below(10)}e${below(14) - 6}`),
      () => pick([BigInt, String])(`${below(1e9)}${below(1e9)}${below(1e4)}`),
    ])();

  const ZONES = words(
    "UTC utc Etc/UTC Etc/Greenwich GMT EST US/Pacific America/New_York america/los_angeles America/Chicago America/Denver America/Toronto " +
      "America/St_Johns America/Phoenix America/Sao_Paulo America/Mexico_City Europe/London Europe/Dublin Europe/Berlin " +
      "Europe/Paris Europe/Amsterdam Europe/Lisbon Europe/Moscow Europe/Kyiv Europe/Istanbul Asia/Kolkata Asia/Kathmandu Asia/Tokyo Asia/Shanghai " +
      "Asia/Singapore Asia/Dubai Africa/Cairo Africa/Lagos Australia/Sydney Australia/Lord_Howe Pacific/Auckland Pacific/Honolulu Etc/GMT+5",
  );
  const time = () => {
    const [first, years] = pick([
      [2015, 15],
      [2015, 15],
      [2015, 15],
      [1970, 80],
      [1850, 300],
    ]);
    return Date.UTC(
      first + below(years),
      below(12),
      1 + below(31),
      below(24),
      below(60),
      below(60),
      below(1000),
    );
  };
  const WIDTHS = ["numeric", "2-digit"];
  const STYLES = words("full long medium short");
  const dateParts = () => ({
    ...some(0.3, { weekday: words("short long short long narrow") }),
    ...some(0.7, { year: WIDTHS, month: [...WIDTHS, ...words("short long narrow")], day: WIDTHS }),
  });
  const timeParts = () => ({
    ...Object.fromEntries(
      pick(
        ["hour", "hour minute", "hour minute", "hour minute second", "minute second"].map(words),
      ).map((name) => [name, pick(WIDTHS)]),
    ),
    ...some(0.03, { fractionalSecondDigits: [1, 2, 3] }),
    ...some(0.3, { timeZoneName: words("short short long shortOffset longOffset") }),
  });

  const LETTERS = [..."aAbBeEnNoOsSzZ  0012359-_.,'/@&(éÉèêñöÖüåç"];
  const RARE = [
    ..."ßæÆøØłŁđœŒ‘’–—…€$²ﬁαΩжЖйЙиё中文日本한글あアが😀🚀\t\n\u0301\u00a0\u200b\ufe0fıİệơ",
  ];
  const PLAIN = {
    ß: "ss",
    æ: "ae",
    Æ: "Ae",
    œ: "óe",
    ø: "ö",
    ł: "l",
    đ: "d",
    "’": "'",
    "‘": "’",
    й: "и",
    あ: "ア",
  };
  const word = () =>
    Array.from({ length: below(6) }, () => pick(random() < 0.9 ? LETTERS : RARE)).join("");
  const similar = (text) =>
    [...text]
      .map((char) =>
        pick([
          char,
          char,
          char.toUpperCase(),
          char.normalize("NFD"),
          char.normalize("NFKD")[0],
          PLAIN[char] ?? char,
        ]),
      )
      .join("")
      .toWellFormed();

  const described = (format, value) => [
    format.format(value),
    format.formatToParts(value),
    format.resolvedOptions(),
  ];
  const KINDS = {
    numbers() {
      const currency = {
        style: "currency",
        currency: pick(words("USD usd EUR GBP JPY CAD INR CHF KWD SEK BRL")),
      };
      const options = {
        ...pick([
          {},
          {},
          { style: "percent" },
          currency,
          {
            ...currency,
            ...some(0.5, {
              currencyDisplay: words("code narrowSymbol"),
              currencySign: ["accounting"],
            }),
          },
        ]),
        ...some(0.25, {
          minimumFractionDigits: [0, 1, 2],
          maximumFractionDigits: [2, 3, 6],
          notation: ["compact"],
        }),
        ...some(0.1, {
          maximumFractionDigits: [0, 1],
          minimumSignificantDigits: [1, 3],
          maximumSignificantDigits: [3, 5],
          minimumIntegerDigits: [2, 5],
          compactDisplay: ["long"],
          useGrouping: [true, false, "min2", "always"],
          signDisplay: words("always never exceptZero negative"),
          roundingMode: words("ceil floor expand trunc halfCeil halfFloor halfTrunc halfEven"),
          trailingZeroDisplay: ["stripIfInteger"],
        }),
      };
      const [tag, value] = [locale(), number()];
      return [
        [tag, options, String(value)],
        () => [
          described(new Intl.NumberFormat(tag, options), value),
          [value].toLocaleString(tag, options),
        ],
      ];
    },
    dates() {
      const options = {
        ...pick([
          dateParts,
          timeParts,
          () => ({ ...dateParts(), ...timeParts() }),
          () => some(0.7, { dateStyle: STYLES, timeStyle: STYLES }),
        ])(),
        ...some(0.7, { timeZone: ZONES }),
        ...some(0.15, { hour12: [true, false], hourCycle: words("h11 h12 h23 h24") }),
      };
      const [tag, date] = [locale(), new Date(time())];
      const method = pick(
        [
          "toLocaleString",
          !options.timeStyle && "toLocaleDateString",
          !options.dateStyle && "toLocaleTimeString",
        ].filter(Boolean),
      );
      if (random() < 0.5) return [[tag, options, date, method], () => date[method](tag, options)];
      return [[tag, options, date], () => described(new Intl.DateTimeFormat(tag, options), date)];
    },
    strings() {
      const options = some(0.25, {
        numeric: [true],
        sensitivity: words("base accent case"),
        caseFirst: ["upper", "lower"],
        ignorePunctuation: [true],
      });
      const [tag, a] = [locale(), word()];
      const b = pick([word, () => similar(a), () => similar(a) + word()])();
      return [
        [tag, options, a, b],
        () => [a.localeCompare(b, tag, options), new Intl.Collator(tag, options).compare(b, a)],
      ];
    },
    phrases() {
      const [tag, value] = [
        english(),
        pick([0, -0, 1, -1, 2, 3, 11, 21, 112, 1.5, 0.999, -1.004, 1234, below(200) - 100]),
      ];
      const [unit, items] = [
        pick(words("second minutes hour day days week month quarter year")),
        words("a b c d").slice(below(5)),
      ];
      const [relative, plural, list] = [
        { numeric: ["auto"] },
        { type: ["ordinal"] },
        { type: ["disjunction"] },
      ].map((choices) => some(0.5, choices));
      return [
        [tag, value, unit, items, relative, plural, list],
        () => [
          new Intl.RelativeTimeFormat(tag, relative).format(value, unit),
          new Intl.PluralRules(tag, plural).select(value),
          new Intl.ListFormat(tag, list).format(items),
        ],
      ];
    },
  };

  return Array.from({ length: count }, () => {
    const [question, answer] = KINDS[kind]();
    try {
      return [JSON.stringify(question), JSON.stringify(answer())];
    } catch (error) {
      return [JSON.stringify(question), error.name];
    }
  });
}
