"""The text that `check` runs by default. Prose, figures and code, with little repetition that a model could copy."""

TEXT = """\
The lighthouse at the end of the harbour wall was built in 1874, after three fishing boats were lost in a single
winter. For a century it was tended by keepers who climbed its 112 steps every evening, trimmed the wick, and wound the
clockwork that turned the lens. Their logbooks survive in the town museum. Most entries record only the wind and the
weather, but here and there a keeper mentions a passing whale, a sick child, or the price of lamp oil.

Why does bread rise? Yeast feeds on the sugars in flour and gives off carbon dioxide. In a thin batter the gas would
simply escape, but kneading joins the proteins of wheat into an elastic net that traps it. Warmth speeds the process and
salt slows it down. In the oven the bubbles swell one last time before the heat kills the yeast and sets the crumb,
while the surface dries, browns and turns into crust. Many bakers leave their dough in a cold room overnight, because a
slow rise gives a better flavour.

"You said that the train left at nine," Marta complained, dropping her suitcase on the empty platform.
"It did," her brother answered. "That is exactly the trouble."
They bought two cups of coffee from a machine and sat down to study the timetable. The next connection would get them
to the border by midnight, provided that it was not late, and neither of them wanted to telephone their aunt to explain.

A binary search finds a value in a sorted list by halving the range that could hold it:

    def search(items, wanted):
        low, high = 0, len(items)
        while low < high:
            middle = (low + high) // 2
            if items[middle] < wanted:
                low = middle + 1
            else:
                high = middle
        return low

A list of one million entries therefore needs about twenty comparisons. The idea is simple, yet it is famously easy to
get wrong at the edges, so test it with an empty list, with one element, and with a value larger than all the others.

Suppose that a tank holds 600 litres. One pipe fills it in 20 minutes and another in 30. Together they deliver 30 + 20 =
50 litres a minute, so the tank is full after 12 minutes. If a drain that lets out 10 litres a minute is left open by
mistake, the job takes a quarter of an hour instead.

Rivers shape the land slowly and then all at once. For decades a stream may do no more than move sand from the outside
of one bend to the inside of the next, until a flood cuts through the neck of a loop and leaves a curved lake behind.
Reeds close in from the banks, herons arrive, and within a few generations the lake has become a meadow. Seen from the
air, a wide valley is covered with such scars, each marking a place where the water used to run.

Dear Ms Okafor, thank you for your letter of 3 March. We are sorry to hear that the parcel arrived damaged. A
replacement was sent this morning and should reach you within five working days. There is no need to return the broken
item, although a photograph of the packaging would help us to take the matter up with the carrier. Yours sincerely, the
customer service team.

Le marché ouvre à sept heures, et les meilleurs fromages sont vendus avant midi. Am Sonntag bleiben die meisten
Geschäfte geschlossen. Mañana iremos a la playa si no llueve.

The Moon always shows us the same face, because it turns once on its axis in the time that it takes to circle the
Earth. This is no coincidence. Long ago it spun faster, but the tides that our planet raised in its rock acted as a
brake. The same friction works in the other direction too: our days are growing longer by a couple of milliseconds each
century, and the Moon drifts away by almost four centimetres a year, as mirrors left by astronauts allow us to measure.

Before you repot a house plant, water it well and let it drain. Choose a container only slightly wider than the old one,
since wet soil that no root can reach soon turns sour. Loosen the tangled roots with your fingers, cut away any that are
black or soft, and set the plant at the same depth as before. Keep it out of direct sun for a week, and do not feed it
until new leaves appear.

The council met on Tuesday to discuss the proposed bridge. Supporters argued that it would take heavy lorries out of the
old town and cut the journey to the hospital by half. Opponents replied that the cost had already doubled, and that new
roads tend to fill with new traffic. After four hours of debate, members voted by fourteen to eleven to ask for another
study, which is expected to report in the autumn.

An orchestra tunes to the oboe, whose note is steady and easy to hear. The strings follow first, then the woodwind and
the brass, and for half a minute the hall is filled with a sound that belongs to no composer. Then the lights go down,
somebody coughs, and the conductor walks on. Musicians say that the silence just before the first bar is the part of the
evening that they can never rehearse, and that it tells them almost everything about the audience they are to play for.
"""
