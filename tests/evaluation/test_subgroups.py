import pytest

from fewsight.evaluation.subgroups import find_subgroup_levels, get_eye_values


def count_level_sizes(values):
    return {name: int(mask.sum()) for name, mask in find_subgroup_levels(values).items()}


def test_continuous_column_is_split_into_tertiles_and_missing_values():
    ages = [str(age) for age in range(30, 91)]
    expected = {"under 50": 20, "50 to under 70": 20, "70 or more": 21, "not recorded": 1}
    assert count_level_sizes([*ages, ""]) == expected


def test_few_distinct_numbers_are_categorical():
    assert count_level_sizes(["1", "2", "2"]) == {"1": 1, "2": 2}


def test_free_text_and_constants_are_not_subgroups():
    assert (
        count_level_sizes([f"note {n}" for n in range(30)])
        == count_level_sizes(["same"] * 30)
        == {}
    )


def test_tertile_boundaries_reveal_no_record_number():
    numbers = [str(41_234 + 1_017 * n) for n in range(31)]
    assert not any(number in name for number in numbers for name in find_subgroup_levels(numbers))


def test_eye_values_are_normalized_and_blank_cells_are_empty():
    cells = ["OD", "R", "right eye", "os", "Left", "", "unknown"]
    assert get_eye_values({"Eye": cells}) == ["right"] * 3 + ["left"] * 2 + [""] * 2


@pytest.mark.parametrize("missing_value", ["NA", "n/a", "?", "#N/A", "declined"])
def test_non_numeric_cell_in_continuous_column_is_missing(missing_value):
    ages = [*map(str, range(30, 89)), "63,5", ">89", missing_value]
    assert count_level_sizes(ages) == {
        "under 50": 20,
        "50 to under 69": 20,
        "69 or more": 21,
        "not recorded": 1,
    }


def test_year_boundaries_are_whole_years():
    years = [str(year) for year in range(2011, 2024)] * 3
    assert list(count_level_sizes(years)) == ["under 2015", "2015 to under 2019", "2019 or more"]
    assert list(count_level_sizes(["2019", "2020", "2021"] * 5)) == ["2019", "2020", "2021"]


def test_a_small_study_gets_no_subgroup_for_each_age_or_name():
    assert len(find_subgroup_levels(["41", "55", "58", "63", "70", "77"] * 9, patient_count=6)) == 3
    assert find_subgroup_levels(["Ab", "Cd", "Ef", "Gh"] * 9, patient_count=4) == {}


def test_levels_are_in_natural_sort_order():
    assert list(count_level_sizes(["10", "2", "1"] * 2)) == ["1", "2", "10"]
    assert list(count_level_sizes(["site 10", "Site 2", "site 1"] * 2)) == [
        "site 1",
        "Site 2",
        "site 10",
    ]
