"""A newest-first list that stays quick on a huge table: no COUNT, OFFSET or DISTINCT."""

from collections.abc import Iterator
from copy import copy
from datetime import date, timedelta
from operator import attrgetter
from typing import Any

from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import PAGE_VAR, ChangeList
from django.db.models import Max, Min, Q, QuerySet, Subquery
from django.http import HttpRequest
from django.utils.text import smart_split, unescape_string_literal

from django_distlock.admin import cells


def search_words(query: str) -> list[str]:
    """The words of a search. As in Django's own, quotes keep a phrase together."""
    words = (
        unescape_string_literal(word) if word[0] in "\"'" and word[0] == word[-1] else word
        for word in smart_split(query)
    )
    return list(dict.fromkeys(filter(None, words)))


def has_words(query: str, *texts: object) -> bool:
    """Whether each word of a search is in one of these texts."""
    text = "\n".join(map(str, texts)).lower()
    return all(word.lower() in text for word in search_words(query))


class KeysetChangeList(ChangeList):
    """Pages by keyset: the page parameter is the id of the last row on the previous page."""

    date_hierarchy: str

    def get_filters(self, request: HttpRequest) -> Any:
        try:
            return super().get_filters(request)
        except (ValueError, OverflowError) as error:  # a date at the calendar's end
            raise IncorrectLookupParameters(error) from error

    def get_results(self, request: HttpRequest) -> None:
        field, enough, exact = self.date_hierarchy, self.list_per_page + 1, self.exact_match()
        rows = rest = self.queryset.order_by(f"-{field}", "-pk")
        self.continued = PAGE_VAR in request.GET
        if self.continued:
            last = self.root_queryset.filter(pk=self.page_num)
            boundary = Subquery(last.values(field))
            rows = rows.filter(**{f"{field}__lte": boundary})
            rows = rows.filter(Q(**{f"{field}__lt": boundary}) | Q(pk__lt=self.page_num))
        if exact and (not self.continued or last.filter(exact).exists()):
            found = list(rows.filter(exact)[:enough])
        else:
            found, rest = [], rows
        rest = rest.exclude(exact)
        matches = {row for q in self.search_conditions() for row in rest.filter(q)[:enough]}
        found = [*found, *sorted(matches, key=attrgetter(field, "pk"), reverse=True)][:enough]
        self.result_list = found[: self.list_per_page]
        self.multi_page = len(found) > self.list_per_page
        self.older = self.multi_page and self.get_query_string({PAGE_VAR: found[-2].pk})
        self.result_count = self.full_result_count = len(self.result_list)

    def exact_match(self) -> Q:
        """The rows that come before all others, however old they are. Empty for none."""
        return Q()

    def search_conditions(self) -> list[Q]:
        """A row may match any of these. Each gets its own query, since OR would use no index."""
        return [Q()]

    def calendar(self) -> ChangeList:
        """A copy of this list for the `date_hierarchy` tag, which would otherwise use DISTINCT."""
        stand_in: Any = copy(self)
        stand_in.queryset = _DateRange(self.root_queryset, self.date_hierarchy, self.params)
        return stand_in  # type: ignore[no-any-return]


class _DateRange:
    """Stands in for a queryset. It offers every date from the first row's to the last row's."""

    def __init__(self, rows: QuerySet[Any], field: str, params: dict[str, Any]) -> None:
        # Asked together, SQLite would read the whole index.
        self._ends = rows.aggregate(first=Min(field)) | rows.aggregate(last=Max(field))
        self._year, self._month = params.get(f"{field}__year"), params.get(f"{field}__month")

    def aggregate(self, **kwargs: object) -> dict[str, Any]:
        return self._ends

    def datetimes(self, field: str, kind: str) -> list[date]:
        start = {"year": {"month": 1, "day": 1}, "month": {"day": 1}, "day": {}}[kind]
        return sorted({day.replace(**start) for day in self._days()})

    def _days(self) -> Iterator[date]:
        if self._ends["first"]:
            first, last = (cells.local(self._ends[end]).date() for end in ("first", "last"))
            for day in (first + timedelta(n) for n in range((last - first).days + 1)):
                if (
                    int(self._year or day.year) == day.year
                    and int(self._month or day.month) == day.month
                ):
                    yield day
