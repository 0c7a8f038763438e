"""The labelling page, in a browser."""

from contextlib import contextmanager
from pathlib import Path
from threading import Thread

import httpx
import pytest
from playwright.sync_api import expect
from sklearn.metrics import cohen_kappa_score

from fewsight.commands.label import create_labelling_app
from fewsight.data import phantoms
from fewsight.labelling.active_learner import ActiveLearner
from fewsight.project.study import open_studies
from fewsight.web.server import create_http_server, open_listener
from tests import tiny
from tests.images import write_texture_images
from tests.labelling.pools import (
    SHEET_PATH,
    STAGES,
    get_true_label,
    get_wrong_label,
    label_cases,
    wait_for_ranking,
)

pytestmark = pytest.mark.slow

MIN_VIEW_MS = 500
KEYS = {"NORMAL": "1", "DME": "2"}
PHONE_VIEWPORT = {"width": 360, "height": 640}


@pytest.fixture
def page(page):
    """A page whose timers the test can advance or pause. A script error fails the test."""
    page_errors = []
    page.context.on("weberror", lambda error: page_errors.append(error.error))
    page.context.clock.install(time=0)
    page.set_viewport_size({"width": 840, "height": 560})  # software rendering is slow
    yield page
    assert not page_errors


@contextmanager
def serve_in_thread(app=None, port=0):
    """Serve `app`, or the project in the working directory, without the cost of a new process."""
    server = create_http_server(app or create_labelling_app(open_studies()[0], None))
    with open_listener("127.0.0.1", port, None) as listener:
        port = listener.getsockname()[1]
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            tiny.wait_until(lambda: server.started)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def serve_in_subprocess(directory):
    """Run `fewsight label` in a subprocess, which is killed on exit."""
    port = tiny.find_free_port()
    with tiny.run_in_background(directory, "fewsight", "label", ".", "--port", port):
        tiny.wait_until(lambda: tiny.is_server_healthy(port))
        yield f"http://127.0.0.1:{port}"


def seed_labels(base_url, count, grader="Grader A", wait_for_model=False, **options):
    """Give `count` cases their true labels through the HTTP interface, and return their paths."""
    with httpx.Client(base_url=base_url, trust_env=False, verify=False, timeout=None) as client:
        responses = label_cases(client, count, grader=grader, **options)
        client.post("/lease", json={}).raise_for_status()
        if wait_for_model:
            wait_for_ranking(client)
    return [response["case"] for response in responses]


def enter_grader(page, grader):
    page.get_by_label("Who is grading?").fill(grader)
    page.keyboard.press("Enter")


def open_page(page, base_url, grader="Grader A"):
    page.goto(base_url)
    enter_grader(page, grader)


def open_view(page, name):
    page.get_by_role("navigation").get_by_role("button", name=name).first.click()
    wait_until_idle(page)


def wait_until_idle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")
    page.clock.fast_forward(MIN_VIEW_MS)


def wait_for_case(page):
    wait_until_idle(page)
    return page.locator(".viewer-image").get_attribute("alt")


def press_key(page, key):
    """Press `key` once the page is ready, and return the name of the displayed image."""
    name = wait_for_case(page)
    page.keyboard.press(key)
    return name


def open_ranked_case(page, name):
    open_view(page, "Find cases")
    cards = page.locator("#cards li")
    expect(cards.first).to_be_visible()
    while not cards.filter(has_text=name).count():
        card_count = cards.count()
        page.locator("#more").click()
        expect(cards).not_to_have_count(card_count)
    cards.filter(has_text=name).get_by_role("button", name="Label").click()
    assert wait_for_case(page) == name


def read_annotations(project):
    rows = tiny.read_csv_rows(project / "data/eyes/labelling.csv")
    return {row["image"]: row["label"] or row["note"] for row in rows if row["step"]}


def test_labels_survive_a_server_kill_and_reach_training_and_review(
    page, project, run_label_command
):
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    with serve_in_subprocess(project) as base_url:
        expected = {path: get_true_label(path) for path in seed_labels(base_url, 26)}
        open_page(page, base_url)
        for index in range(4):
            # The two wrong training labels are for Review to list.
            get_label = get_wrong_label if index in (2, 3) else get_true_label
            label = get_label(wait_for_case(page))
            expected[press_key(page, KEYS[label])] = label
        unlabelled_path = wait_for_case(page)
    assert len(expected) == 30
    page.keyboard.press("1")
    expect(page.get_by_role("alert")).to_contain_text("Not saved. The server did not respond")
    assert wait_for_case(page) == unlabelled_path
    with serve_in_thread(run_label_command(project), port=int(base_url.rpartition(":")[2])):
        page.reload()
        expect(page.locator("#annotated-count")).to_contain_text("30 of")
        assert read_annotations(project) == expected
        expect(page.locator("#score")).to_contain_text("95% interval")
        page.set_viewport_size({"width": 320, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") == 320
        page.get_by_role("button", name="Find cases").click()
        page.get_by_role("button", name="More like this").first.click()
        expect(page.locator("#cards h2").first).to_contain_text("Similarity 1.00")
        with page.expect_download() as download:
            page.get_by_role("button", name="Save as CSV").click()
        assert tiny.read_csv_rows(download.value.path())[0]["likeness"].startswith(
            ("1.0", "0.9999")
        )
    assert all(url.startswith((base_url, f"blob:{base_url}", "data:")) for url in requests)

    # DVC must detect the labels. The later stages run here, without the cost of a process each.
    output = tiny.run_process(project, "dvc", "repro", "catalog@eyes")
    assert "catalog" in tiny.parse_executed_stages(output)
    tiny.copy_empty_store(project)
    tiny.run_stages(*STAGES[1:], "register")
    rows = tiny.read_csv_rows("results/eyes/split.csv")
    assert {row["path"]: row["label"] for row in rows} == expected
    assert sum(row["split"] == "test" for row in rows) == 7
    assert "unlabelled images" in Path("results/eyes/report.html").read_text("utf-8")
    assert "up to date" in tiny.run_process(project, "dvc", "status", "data/eyes.dvc")
    untracked = tiny.run_process(project, "git", "status", "--short", "-uall")
    assert "labelling.csv" not in untracked
    assert "held_out_patients" not in untracked

    candidates = tiny.read_csv_rows("results/eyes/suspects.csv")
    label_issues = [row for row in candidates if row["label"] != row["prediction"]]
    issue_paths = [row["path"] for row in label_issues]
    assert set(issue_paths) <= {row["path"] for row in rows if row["split"] == "train"}
    path = label_issues[0]["path"]
    prediction = label_issues[0]["prediction"]
    with serve_in_thread() as base_url:
        page = page.context.new_page()
        open_page(page, base_url)
        open_view(page, "Review")
        expect(page.locator("#cards .name")).to_have_text(issue_paths)
        card = page.locator("#cards li").first
        expect(card).to_contain_text(f"Labelled {expected[path]}, predicted {prediction}")
        card.get_by_role("button").click()
        assert press_key(page, KEYS[prediction]) == path
        expect(page.locator("#cards .name")).to_have_text(issue_paths[1:])
    assert read_annotations(project) == expected | {path: prediction}


def test_undo_skip_navigation_and_second_tab_lose_no_annotation(page, project, without_score):
    with serve_in_thread() as base_url:
        open_page(page, base_url)
        first, skipped, ungradable = (press_key(page, key) for key in "1sX")
        wait_for_case(page)
        assert read_annotations(project) == {
            first: "NORMAL",
            skipped: "skipped",
            ungradable: "ungradable",
        }
        page.goto(f"{base_url}/health")
        page.go_back()
        page.reload()
        press_key(page, "u")
        assert press_key(page, "2") == ungradable
        wait_for_case(page)
        other_tab = page.context.new_page()
        open_page(other_tab, base_url)
        # Both tabs open the same case from the ranked list.
        for tab in (page, other_tab):
            open_ranked_case(tab, ungradable)
        assert press_key(page, "1") == ungradable
        wait_for_case(page)
        press_key(other_tab, "s")
        expect(other_tab.get_by_role("alert")).to_contain_text('is now "NORMAL"')
        assert read_annotations(project) == {
            first: "NORMAL",
            skipped: "skipped",
            ungradable: "NORMAL",
        }


def test_new_multilabel_project_supports_frame_navigation_and_zoom(
    page, tmp_path, monkeypatch, run_label_command, backbone_weights, without_model
):
    monkeypatch.chdir(tmp_path)
    phantoms.write_set(tmp_path, "volumes", 0, 2, frames=3)
    options = ["--images", "images", "--findings", "<b>x</b>,fluid", "--one-per-patient"]
    with serve_in_thread(run_label_command("eyes", *options)) as base_url:
        open_page(page, base_url)
        file, _, frame = wait_for_case(page).partition("#")
        page.keyboard.press("ArrowRight")
        expect(page.locator(".viewer-image")).to_have_attribute("alt", f"{file}#{int(frame) + 1}")
        page.keyboard.press("z")
        expect(page.locator("scan-viewer")).to_have_attribute("zoomed", "")
        stage, image = (
            page.locator(f".viewer-{name}").bounding_box() for name in ("stage", "layers")
        )
        assert image["height"] > 1.5 * stage["height"]
        for key in ("1", "2", "Enter"):
            press_key(page, key)
        negative_path = press_key(page, "Enter").partition("#")[0]
        wait_for_case(page)
        assert page.locator("b").count() == 0
    assert read_annotations(tmp_path / "eyes") == {file: "<b>x</b>;fluid", negative_path: "none"}


def configure_multilabel_task(project):
    data = {
        "archive": True,
        "findings": ["fluid", "drusen"],
        "patient_pattern": tiny.PATIENT_PATTERN,
    }
    tiny.set_params(project, studies={"eyes": {"data": data}})


def test_enter_saves_findings_after_a_tool_was_used(page, project, without_model):
    configure_multilabel_task(project)
    with serve_in_thread() as base_url:
        open_page(page, base_url)
        expected = {wait_for_case(page): "ungradable"}
        page.locator("#ungradable").click()
        expected[press_key(page, "Enter")] = "none"
        expected[wait_for_case(page)] = "skipped"
        page.locator("#skip").click()
        press_key(page, "1")
        expected[press_key(page, "Enter")] = "fluid"
        wait_for_case(page)
        page.locator(".viewer-zoom-in").click()
        expected[press_key(page, "Enter")] = "none"
        wait_for_case(page)
        page.locator("#undo").click()
        press_key(page, "2")
        expected[press_key(page, "Enter")] = "drusen"
        wait_for_case(page)
        page.locator("#ungradable").focus()  # as with the Tab key
        expected[press_key(page, "Enter")] = "ungradable"
        expected[press_key(page, "Enter")] = "none"
        wait_for_case(page)
    assert len(expected) == 7
    assert read_annotations(project) == expected


def test_two_tabs_are_given_different_cases(page, project, without_model):
    with serve_in_thread() as base_url:
        tabs = [page, page.context.new_page()]
        for tab in tabs:
            open_page(tab, base_url)
        expected = {}
        for _ in range(4):
            assert wait_for_case(tabs[0]) != wait_for_case(tabs[1])
            for tab, key, label in zip(tabs, "12", ("NORMAL", "DME"), strict=True):
                expected[press_key(tab, key)] = label
        for tab in tabs:
            wait_for_case(tab)
    assert len(expected) == 8
    assert read_annotations(project) == expected


def test_undo_keeps_an_equal_label_that_another_tab_saved(page, project, without_score):
    with serve_in_thread() as base_url:
        open_page(page, base_url)
        expected = {press_key(page, "2"): "DME", press_key(page, "1"): "NORMAL"}
        wait_for_case(page)
        with page.expect_popup() as popup:  # copies sessionStorage, as "Duplicate tab" does
            page.evaluate("() => { window.open(location.href); }")
        other_tab = popup.value
        press_key(other_tab, "u")
        wait_for_case(other_tab)
        assert read_annotations(project) == expected

        open_ranked_case(other_tab, list(expected)[1])
        press_key(other_tab, "1")
        wait_for_case(other_tab)
        press_key(page, "u")
        expect(page.get_by_role("alert")).to_contain_text("from another tab")
        assert read_annotations(project) == expected


def test_skip_keeps_an_existing_label(page, project, without_score):
    with serve_in_thread() as base_url:
        open_page(page, base_url)
        expected = {press_key(page, "2"): "DME", press_key(page, "1"): "NORMAL"}
        open_ranked_case(page, next(iter(expected)))
        press_key(page, "s")
        wait_for_case(page)
    assert read_annotations(project) == expected


def is_preload_request(request, previous_case):
    if not request.url.endswith("/next"):
        return False
    return request.post_data_json["leased"] not in ([], [previous_case])


@pytest.mark.parametrize("repetition", ["double press", "key repeat", "double click"])
def test_repeated_input_does_not_label_the_next_case(page, project, without_model, repetition):
    with serve_in_thread() as base_url:
        open_page(page, base_url)
        first = wait_for_case(page)
        page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
        button = page.locator("#label-buttons button").first
        # The page asks for a case to preload once the next case is on the screen.
        with page.expect_request(lambda request: is_preload_request(request, first)):
            if repetition == "double press":
                page.keyboard.press("1")
            elif repetition == "key repeat":
                button.focus()
                page.keyboard.down("Enter")
            else:
                button.click()
        if repetition == "double press":
            page.clock.run_for(MIN_VIEW_MS - 1)
            page.keyboard.press("1")
        elif repetition == "key repeat":
            wait_for_case(page)
            page.keyboard.down("Enter")  # `repeat` is true, as the key was never released
        else:
            wait_for_case(page)
            page.mouse.down(click_count=2)
            page.mouse.up(click_count=2)
        second = press_key(page, "2")
        wait_for_case(page)
    assert read_annotations(project) == {first: "NORMAL", second: "DME"}


def read_row(path, *columns):
    [row] = [row for row in tiny.read_csv_rows(SHEET_PATH) if row["image"] == path]
    return [row[column] for column in columns]


def test_each_label_records_its_grader_and_can_be_corrected(page, project, without_model):
    grader = "=<i>Grader</i> Ä"
    with serve_in_thread() as base_url:
        open_page(page, base_url, grader)
        paths = [press_key(page, key) for key in "12x"]
        open_view(page, "Past labels")
        expect(page.locator("#cards .name")).to_have_text(paths[::-1])
        expect(page.locator("#cards h2")).to_have_text(["ungradable", "DME", "NORMAL"])
        page.get_by_label("Search").press_sequentially(paths[1][-11:])  # has shortcut keys
        expect(page.locator("#cards .name")).to_have_text([paths[1]])
        page.get_by_label("Search").clear()
        page.get_by_label("Filter by label").select_option("NORMAL")
        expect(page.locator("#cards .gradings")).to_have_text([f"{grader}: NORMAL"])
        page.get_by_role("button", name="Correct").click()
        assert press_key(page, "2") == paths[0]
        expect(page.locator("#cards h2")).to_have_text(["DME"])
        page.locator("#change-grader").click()
        enter_grader(page, "Grader B")
        expect(page.locator("#undo")).to_be_disabled()
        open_view(page, "Label")
        paths.append(press_key(page, "1"))
        wait_until_idle(page)
    rows = open_studies()[0].annotation_store.read_annotations()
    assert {row.image: (row.label or row.note, row.grader) for row in rows if row.step} == {
        paths[0]: ("DME", grader),
        paths[1]: ("DME", grader),
        paths[2]: ("ungradable", grader),
        paths[3]: ("NORMAL", "Grader B"),
    }


def test_second_grader_is_blind_and_a_disagreement_awaits_adjudication(
    page, project, without_model
):
    def read_labels():
        catalog = open_studies()[0].read_annotated_dataset()
        return {case.path: case.label for case in catalog.train + catalog.test}, catalog.notices

    with serve_in_thread() as base_url:
        paths = seed_labels(base_url, 8)
        open_page(page, base_url, "Grader B")
        open_view(page, "Past labels")
        expect(page.locator("#list-summary")).to_contain_text("Another grader's 8 images")
        expect(page.locator("#cards li")).to_have_count(0)
        open_view(page, "Double grade")
        expect(page.locator("#second-count")).to_have_text("8 images to double grade")
        second_labels = {}
        for index in range(8):
            path = wait_for_case(page)
            assert page.locator("#label-buttons [aria-pressed=true], #prompt:visible").count() == 0
            second_labels[path] = get_wrong_label(path) if index == 1 else get_true_label(path)
            page.keyboard.press(KEYS[second_labels[path]])
            expect(page.get_by_role("status")).to_have_text(f"Saved {path}: {second_labels[path]}.")
        expect(page.locator("#done")).to_contain_text("No case is waiting for a second grading")
        disputed_path = list(second_labels)[1]
        true_labels = {path: get_true_label(path) for path in paths}
        labels, issues = read_labels()
        assert labels == {path: true_labels[path] for path in paths if path != disputed_path}
        assert [issue.paths for issue in issues if issue.level == "warning"] == [[disputed_path]]

        page.locator("#change-grader").click()
        enter_grader(page, "Grader C")
        open_view(page, "Disagreements")
        kappa = cohen_kappa_score(
            *([labels[path] for path in paths] for labels in (true_labels, second_labels))
        )
        agreement = f"The graders agree on 7 of 8 images (88%); Cohen's kappa {kappa:.2f}"
        expect(page.locator("#agreement")).to_have_text(agreement)
        expect(page.locator("#cards .name")).to_have_text([disputed_path])
        page.get_by_role("button", name="Adjudicate").click()
        first_label, second_label = true_labels[disputed_path], second_labels[disputed_path]
        expect(page.locator("#prompt")).to_contain_text(
            f"Grader A: {first_label} · Grader B: {second_label}"
        )
        press_key(page, KEYS[second_label])
        expect(page.locator("#list-summary")).to_contain_text("0 unresolved disagreements")
        expect(page.locator("#agreement")).to_have_text(agreement)
    assert read_row(disputed_path, "grader", "second_grader", "adjudicator") == [
        f"Grader {letter}" for letter in "ABC"
    ]
    labels, issues = read_labels()
    assert labels == second_labels
    [message] = [issue.message for issue in issues if issue.kind == "graders"]
    assert "by 3 graders" in message
    assert f"7/8 (88%; Cohen's kappa {kappa:.2f}). Adjudication settled 1 of 1" in message


def test_exhausted_test_patients_do_not_end_the_labelling(page, project, without_model):
    with serve_in_thread() as base_url:
        open_page(page, base_url)
        wait_until_idle(page)
        test_patients = {row["image"].split("-")[1] for row in tiny.read_csv_rows(SHEET_PATH)}
        images = Path("data/eyes/images").glob("*/*")
        seed_labels(
            base_url, sum(path.name.split("-")[1] in test_patients for path in images), testing=True
        )
        page.get_by_label("Only held-out test patients").check()
        press_key(page, "1")
        expect(page.locator("#done-message")).to_have_text(
            "No held-out test case is left to label in this tab."
        )
        page.get_by_role("button", name="Continue with all cases").click()
        path = press_key(page, "2")
        wait_until_idle(page)
    assert read_row(path, "label", "split") == ["DME", "train"]


def test_score_is_shown_with_the_count_that_it_was_computed_on(page, project, monkeypatch):
    details = page.locator("#score-details")
    with serve_in_thread() as base_url:
        seed_labels(base_url, 11)
        open_page(page, base_url)
        expect(details).to_contain_text("tested on 2 held-out images")
        expect(page.locator("#score-updating")).to_be_hidden()
        with monkeypatch.context() as patch:
            patch.setattr(ActiveLearner, "_update_curve", lambda *_: False)
            press_key(page, "1")  # the twelfth case is a test case
            expect(page.locator("#annotated-count")).to_contain_text("12 of")
            expect(page.locator("#score-updating")).to_be_visible()
            assert "tested on 2 held-out images" in details.inner_text()
        press_key(page, "1")
        expect(details).to_contain_text("tested on 3 held-out images")
        expect(page.locator("#score-updating")).to_be_hidden()


def test_failed_save_is_on_a_phone_screen(page, project, without_model):
    page.set_viewport_size(PHONE_VIEWPORT)
    with serve_in_thread() as base_url:
        open_page(page, base_url)
        press_key(page, "1")
        wait_until_idle(page)
    page.evaluate("scrollTo(0, 250)")
    page.locator("#label-buttons button").first.click()
    expect(page.get_by_role("alert")).to_contain_text("Not saved.")
    assert page.evaluate("scrollY") >= 250
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
    expect(page.get_by_role("status")).to_be_empty()


def test_find_cases_keeps_its_position_confirms_undoes_and_hides(page, project, without_score):
    names = page.locator("#cards li:visible .name")
    with serve_in_thread() as base_url:
        labelled_paths = seed_labels(base_url, 8, wait_for_model=True)
        open_page(page, base_url)
        open_view(page, "Find cases")
        page.locator("#more").click()
        wait_until_idle(page)
        ranked_paths = names.all_inner_texts()
        path = [path for path in ranked_paths if path not in labelled_paths][-3]
        card = page.locator("#cards li").filter(has_text=path)
        card.get_by_role("button", name="Label").scroll_into_view_if_needed()
        scroll_position = page.evaluate("scrollY")
        assert scroll_position > 1000
        card.get_by_role("button", name="Label").click()
        assert press_key(page, "2") == path
        expect(card).to_contain_text("Grader A: DME")
        wait_until_idle(page)
        assert (page.evaluate("scrollY"), names.all_inner_texts()) == (
            scroll_position,
            ranked_paths,
        )
        expect(page.get_by_role("status")).to_have_text(f"Saved {path}: DME.")
        for selector in ("#status", "#undo"):
            expect(page.locator(selector)).to_be_in_viewport(ratio=1)
        page.locator("#undo").click()
        expect(card).not_to_contain_text("Grader A")
        wait_until_idle(page)
        assert page.evaluate("scrollY") == scroll_position
        assert path not in read_annotations(project)

        page.get_by_label("Hide labelled cases").check()
        wait_until_idle(page)
        pending_paths = names.all_inner_texts()
        assert len(pending_paths) == 24
        assert not set(pending_paths) & set(labelled_paths)
        page.locator("#cards").get_by_role("button", name="Label").first.click()
        press_key(page, "1")
        expect(names).to_have_text(pending_paths[1:])
        press_key(page, "u")
        expect(names).to_have_text(pending_paths)


def test_reload_and_back_restore_the_view(page, project, without_score):
    names = page.locator("#cards li:visible .name")
    with serve_in_thread() as base_url:
        seed_labels(base_url, 8, wait_for_model=True)
        open_page(page, base_url)
        open_view(page, "Find cases")
        page.get_by_label("Hide labelled cases").check()
        page.get_by_role("button", name="More like this").nth(1).click()
        page.locator("#more").click()
        wait_until_idle(page)
        similar_paths = names.all_inner_texts()
        assert len(similar_paths) > 24
        button = page.locator("#cards li").last.get_by_role("button", name="Label")
        button.scroll_into_view_if_needed()
        scroll_position = page.evaluate("scrollY")
        button.click()
        assert wait_for_case(page) == similar_paths[-1]
        page.reload()
        assert wait_for_case(page) == similar_paths[-1]
        assert page.url == f"{base_url}/#find"  # with no file name
        for restore_list in (page.go_back, page.reload):
            restore_list()
            expect(names).to_have_text(similar_paths)
            wait_until_idle(page)
            assert page.evaluate("scrollY") == scroll_position
            expect(page.get_by_label("Hide labelled cases")).to_be_checked()
        page.go_back()
        expect(page.get_by_label("Rank by")).to_have_value("DME")
        page.go_back()
        expect(page.locator("nav [aria-current=true]")).to_have_text("Label")
        expect(page.locator("scan-viewer")).to_be_visible()


def test_images_added_to_a_labelled_project_can_be_labelled(page, project, run_label_command):
    data = {"patient_pattern": tiny.PATIENT_PATTERN, "image_kind": "whole"}
    tiny.set_params(project, studies={"eyes": {"data": data}})  # the directories are the classes
    write_texture_images(Path("new"), ["scan-p0900-OD.png"])
    with serve_in_thread(run_label_command("eyes", "--images", "new")) as base_url:
        open_page(page, base_url)
        path = wait_for_case(page)
        expect(page.locator(".viewer-details dd")).to_have_text([path, "p0900", "right"])
        page.keyboard.press("1")
        expect(page.locator("#annotated-count")).to_have_text("1 of 1 added image annotated")
        expect(page.locator("#done")).to_contain_text("Nothing is left to label")
    case = open_studies()[0].read_annotated_dataset().train[-1]
    assert (case.path, case.label) == (path, "DME")
