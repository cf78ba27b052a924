"""Tells from a table's first rows where its images begin, and which of its columns hold paths, labels and splits."""

from collections.abc import Callable

from hvdtrain.config.tasks import CLASSIFICATION
from hvdtrain.data.formats import headings
from hvdtrain.data.formats.reading import Request, several_headings, split_of
from hvdtrain.data.formats.scanning import is_image

SEARCHED_COLUMNS = 12
ID_WORDS = ("id", "im", "file", "name", "path", "index")
ZEROS = ("0", "0.0", "false")
ONES = ("1", "1.0", "true")
BINARY = (*ZEROS, *ONES, "-1", "-1.0", "yes", "no", "", "na", "nan")


class Shape:
    def __init__(self, rows: list[list[str]], request: Request, names_image: Callable[[str], bool]) -> None:
        self._request = request
        candidates = self._cells_that_may_be_paths(rows)
        found = set(filter(names_image, candidates))
        paths = found | set(filter(is_image, candidates))
        first_path = next((position for position, cells in enumerate(rows) if paths.intersection(cells)), len(rows))
        self.start, self.header = self._header(rows, first_path)
        below = rows[self.start :]
        self.sample = [cells for cells in below if paths.intersection(cells) or not cells[0].startswith("#")] or below
        if self._has_row_names(paths):
            self.header = ["path", *self.header]
        self.path = self._path_position(paths)
        self.joins = any(cell_at(cells, self.path) in found for cells in self.sample)

    def title_at(self, position: int) -> str:
        return cell_at(self.header, position) or f"column {position + 1}"

    def split_position(self, label: int | None) -> int | None:
        """By its heading, or else by holding nothing but the names of splits."""
        if self._request.split_column:
            return headings.position_of(self._request.split_column, self.header)
        if (headed := headings.usual_position("split", self.header)) is not None:
            return headed
        if self.sample and len(self.sample[0]) > 2:
            for position in range(min(len(self.sample[0]), SEARCHED_COLUMNS)):
                if position not in (self.path, label) and all(map(split_of, self._cells_at(position))):
                    return position
        return None

    def other_positions(self) -> list[int]:
        """Of the columns that could hold the label."""
        first = next((cells for cells in self.sample if sum(map(bool, cells)) > 1), [])
        return [position for position, cell in enumerate(first) if cell and position not in self._taken_positions()]

    def binary_positions(self) -> list[int]:
        """Of all other columns, if each has a heading and holds only yes, no or nothing."""
        taken = self._taken_positions()
        groups = headings.likely_groups(self.header)
        positions = [at for at, heading in enumerate(self.header) if heading and at not in taken]
        binary = [at for at in positions if all(cell.lower() in BINARY for cell in self._cells_at(at))]
        return binary if all(at in binary or self.header[at] in groups for at in positions) else []

    def _taken_positions(self) -> list[int | None]:
        named = filter(None, [self._request.group_heading, *self._request.extra_headings])
        return [self.path, self.split_position(None), *(headings.position_of(each, self.header) for each in named)]

    def one_hot_positions(self) -> list[int]:
        """Where each class has a column, and the rows have a 1 in one of them."""
        positions = self.other_positions()
        is_binary = all(cell.lower() in ZEROS + ONES for position in positions for cell in self._cells_at(position))
        if not self.header or len(positions) < 2 or not is_binary:
            return []
        counts = [sum(cell_at(cells, position).lower() in ONES for position in positions) for cells in self.sample]
        return positions if 2 * counts.count(1) > len(counts) else []

    def _cells_at(self, position: int | None) -> list[str]:
        return [cell_at(cells, position) for cells in self.sample]

    def _cells_that_may_be_paths(self, rows: list[list[str]]) -> set[str]:
        if wanted := self._request.path_column:
            columns = [position for cells in rows if (position := headings.position_of(wanted, cells)) is not None]
            return {cell_at(cells, columns[0]) for cells in rows if columns} - {""}
        images = {cell for cells in rows for cell in cells if is_image(cell)}
        return images or {cell for cells in rows for cell in cells[:SEARCHED_COLUMNS] if cell}

    def _header(self, rows: list[list[str]], first_path: int) -> tuple[int, list[str]]:
        """Where the images begin, and the row before them. Titles may stand above that."""
        known = [self._count_known_headings(cells) for cells in rows[:first_path]]
        with_several = [position for position, count in enumerate(known) if count > 1]
        with_any = [position for position, count in enumerate(known) if count]
        if positions := with_several[:1] or with_any[-1:]:
            return positions[0] + 1, rows[positions[0]]
        if first_path == len(rows):
            return 0, []
        width = sum(map(bool, rows[first_path]))
        has_no_path_heading = first_path > 0 and len(rows[first_path - 1]) == width - 1 > 1  # as CelebA's
        if has_no_path_heading and self._request.task != CLASSIFICATION:
            return first_path, rows[first_path - 1]
        start = next(position for position, cells in enumerate(rows) if sum(map(bool, cells)) >= width)
        below = {cell for cells in rows[first_path:] for cell in cells if cell}
        # A row that shares a label with later ones is no header: its image is missing.
        return (start + 1, rows[start]) if below.isdisjoint(rows[start]) else (start, [])

    def _has_row_names(self, paths: set[str]) -> bool:
        """As R writes them, and CelebA: the first column holds the paths, and the header has no cell for it."""
        if not self.header or headings.usual_position("path", self.header) is not None:
            return False
        return all(len(cells) == len(self.header) + 1 and cells[0] in paths for cells in self.sample)

    def _count_known_headings(self, cells: list[str]) -> int:
        def is_headed(role: str) -> bool:
            given = getattr(self._request, f"{role}_column")
            if given and not given.isdecimal():
                return any(headings.position_of(each, cells) is not None for each in (given, *several_headings(given)))
            return headings.usual_position(role, cells) is not None

        return sum(map(is_headed, headings.OF_TABLES))

    def _path_position(self, paths: set[str]) -> int | None:
        if self._request.path_column:
            return headings.position_of(self._request.path_column, self.header)
        headed = headings.usual_position("path", self.header)
        width = max(map(len, self.sample), default=0)
        counts = {position: len(paths.intersection(self._cells_at(position))) for position in range(width)}
        fitting = [position for position in counts if counts[position] and not self._is_plain_count(position)]
        if not fitting:
            return headed if self._count_known_headings(self.header) > 1 else None
        return max(fitting, key=lambda position: (counts[position], position == headed))

    def _is_plain_count(self, position: int) -> bool:
        """Any column of numbers would find images such as 1.jpg, so its heading must say that they are ids."""
        heading = cell_at(self.header, position).lower()
        says_otherwise = bool(heading) and not any(word in heading for word in ID_WORDS)
        return says_otherwise and all(cell.isdecimal() for cell in self._cells_at(position))


def cell_at(cells: list[str], position: int | None) -> str:
    return cells[position] if position is not None and position < len(cells) else ""
