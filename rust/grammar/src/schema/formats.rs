//! The values of each `format`, as regexes. Neither regex allows a value that a validator would refuse.

use std::sync::LazyLock;

pub struct Format {
    pub names: &'static [&'static str],
    /// What is written.
    pub usual: String,
    /// For listed values, and beside a pattern that no usual value has.
    pub wide: String,
}

static FORMATS: LazyLock<Vec<Format>> = LazyLock::new(|| {
    let fourths = "(?:0[48]|[2468][048]|[13579][26])";
    let days = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31";
    let date = format!("(?:[1-9][0-9]{{3}}-(?:{days})|(?:[1-9][0-9]{fourths}|(?:[2468][048]|[13579][26])00)-02-29)");
    let clock = "(?:[01][0-9]|2[0-3]):[0-5][0-9]";
    let time = |decimals| format!(r"{clock}:[0-5][0-9](?:\.[0-9]{{1,{decimals}}})?(?:Z|[+-]{clock})");
    let count = "[0-9]{1,5}";
    let in_a_row =
        |a, b, c| format!("(?:{count}{a}(?:{count}{b}(?:{count}{c})?)?|{count}{b}(?:{count}{c})?|{count}{c})");
    let duration = format!("P(?:{}(?:T{1})?|T{1}|{count}W)", in_a_row('Y', 'M', 'D'), in_a_row('H', 'M', 'S'));

    let word = "[a-z0-9]+(?:-[a-z0-9]+)*";
    let host = format!(r"(?:{word}\.)+[a-z]{{2,}}");
    let hostname = r"(?:[a-z0-9](?:-?[a-z0-9]){0,30}\.){0,3}[a-z](?:-?[a-z0-9]){0,30}";
    let email = |host: &str| format!(r"[A-Za-z0-9_+-]+(?:\.[A-Za-z0-9_+-]+)*@{host}");
    let part = "(?:[A-Za-z0-9._~!$&'()*+,;=:@/?-]|%[0-9A-F]{2})*";
    let url = format!("https?://{host}(?::[0-9]{{1,4}})?(?:/{part}(?:#{part})?)?");
    let authority = "//[A-Za-z0-9._-]*(?::[0-9]{1,4})?";
    let uri = format!("[a-z][a-z0-9+.-]*:(?:{authority}(?:[/?]{part})?|/?[A-Za-z0-9._-]{part})(?:#{part})?");
    let relative = format!("(?:/?[A-Za-z0-9._~-]+(?:[/?]{part})?|/)?(?:#{part})?");
    let octet = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
    let ipv4 = format!(r"{octet}(?:\.{octet}){{3}}");
    let hex = "[0-9a-f]{1,4}";
    let groups = |least: usize, most: usize| match most {
        0 => String::new(),
        _ => format!("(?:{hex}(?::{hex}){{{},{}}}){}", least.max(1) - 1, most - 1, if least == 0 { "?" } else { "" }),
    };
    let short = (0..8).map(|left| format!("{}::{}", groups(left, left), groups(0, 7 - left)));
    let ipv6 = short.chain([groups(8, 8)]).collect::<Vec<_>>().join("|");
    let pointer = "(?:/(?:[^~/]|~[01])*)*";
    let uuid = |version: &str, variant: &str| {
        format!("[0-9a-f]{{8}}-[0-9a-f]{{4}}-{version}[0-9a-f]{{3}}-{variant}[0-9a-f]{{3}}-[0-9a-f]{{12}}")
    };

    let widened = |names, usual: &str, wide: String| Format { names, usual: usual.into(), wide };
    let only = |names, regex: &str| widened(names, regex, regex.into());
    let any_case = |names, regex: &str| widened(names, regex, format!("(?i-u:{regex})"));
    vec![
        only(&["date"], &date),
        widened(&["time"], &time(6), time(9)),
        only(&["time of draft 3"], &format!("{clock}:[0-5][0-9]")),
        widened(&["date-time"], &format!("{date}T{}", time(6)), format!("{date}T{}", time(9))),
        only(&["duration"], &duration),
        any_case(&["email", "idn-email"], &email(&host)),
        any_case(&["hostname", "idn-hostname", "host-name"], hostname),
        only(&["ipv4", "ip-address"], &ipv4),
        any_case(&["ipv6"], &ipv6),
        only(&["ipvanyaddress"], &format!("{ipv4}|{ipv6}")),
        widened(&["uri", "iri", "url"], &url, uri.clone()),
        widened(&["uri-reference", "iri-reference"], &format!("{url}|{relative}"), format!("{uri}|{relative}")),
        only(&["uri-template"], r"(?:[A-Za-z0-9:/?=&._~-]|\{[A-Za-z_][A-Za-z0-9_]*\})*"),
        only(&["json-pointer"], pointer),
        only(&["relative-json-pointer"], &format!("[1-9]?[0-9](?:#|{pointer})")),
        only(&["regex"], r"\^?(?:(?:[A-Za-z0-9 _,:@/.-]|\\[dws.]|\[(?:a-z|A-Z|0-9|_)+\])[*+?]?)*\$?"),
        any_case(&["uuid"], &uuid("[0-9a-f]", "[0-9a-f]")),
        any_case(&["uuid1"], &uuid("1", "[89ab]")),
        any_case(&["uuid3"], &uuid("3", "[89ab]")),
        any_case(&["uuid4"], &uuid("4", "[89ab]")),
        any_case(&["uuid5"], &uuid("5", "[89ab]")),
        any_case(&["uuid7"], &uuid("7", "[89ab]")),
        only(
            &["base64", "byte"],
            "(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/][AQgw]==|[A-Za-z0-9+/]{2}[AEIMQUYcgkosw048]=)?",
        ),
        any_case(&["color"], "#[0-9a-f]{6}"),
    ]
});

/// Any other name is only a note, as the standard has it.
pub fn named(name: &str, is_draft_3: bool) -> Option<&'static Format> {
    let name = if is_draft_3 && name == "time" { "time of draft 3" } else { name };
    FORMATS.iter().find(|format| format.names.contains(&name))
}
