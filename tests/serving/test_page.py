import io
import json
import shutil

import pydicom
import pypdfium2
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from otoflow.data.synthetic import CAMERAS, render_ear_image
from otoflow.model.directory import EVIDENCE_FILE, ModelDirectory
from otoflow.model.evaluation_results import Evidence
from otoflow.model.verdicts import ConfusionCounts
from otoflow_serving.authentication import Authenticator
from otoflow_serving.feedback import FeedbackRepository
from otoflow_serving.tokens import TokenFile
from tests.images.clip_files import blur_frame, encode_video, render_frame

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(find_program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_program("chromium"))


@pytest.fixture
def page(browser):
    errors = []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        yield page
    assert not errors


def select_files(page, files):
    expect(page.locator("#drop")).to_be_visible()
    page.set_input_files(
        "#files",
        [
            {"name": file_name, "mimeType": "image/jpeg", "buffer": content}
            for file_name, content in files.items()
        ],
    )


def correct_to_cholesteatoma(card):
    card.locator("summary").click()
    card.get_by_role("checkbox", name="Cholesteatoma").check()
    card.get_by_role("button", name="Save correction").click()


def open_card(page, client, files):
    """Open the page, upload `files`, and return the first card once all are answered."""
    page.goto(client.server.url)
    select_files(page, files)
    expect(page.locator(".answered")).to_have_count(len(files))
    return page.locator(".case").first


def print_sheets(page):
    return list(pypdfium2.PdfDocument(page.pdf(format="A4")))


def extract_text(sheet):
    """Return the text of a PDF page without whitespace, which depends on line wrapping."""
    return "".join(sheet.get_textpage().get_text_range().split())


def test_findings_heat_maps_and_feedback(
    page, start_server, store, sample_images, expected_predictions, model
):
    client = start_server()
    Image.new("RGB", (300, 300), "grey").save(blank := io.BytesIO(), "JPEG")
    page.goto(client.server.url)
    expect(page.get_by_text("trained on generated images")).to_be_visible()
    expect(page.get_by_text("not validated for your site")).to_be_visible()
    select_files(
        page,
        {
            "<b>wax.jpg": sample_images[1],
            "hole.jpg": sample_images[2],
            "blank.jpg": blank.getvalue(),
            "notes.jpg": b"x",
        },
    )
    wax_card, perforation_card, blank_card, invalid_card = (
        page.locator(".case").nth(index) for index in range(4)
    )

    expect(wax_card.get_by_role("heading")).to_have_text("Earwax plug")
    expect(wax_card.locator(".file")).to_have_text("<b>wax.jpg")
    expect(wax_card.locator(".scores .score")).to_have_count(len(expected_predictions[1].scores))
    width = wax_card.locator(".fill").first.evaluate("bar => parseFloat(bar.style.width)")
    assert width == pytest.approx(100 * expected_predictions[1].scores["earwax_plug"], abs=0.01)
    heat_map = wax_card.get_by_alt_text("Heat map for Earwax plug")
    expect(heat_map).to_have_js_property("naturalWidth", model.spec.recipe.encoder.image_size)
    wax_card.get_by_role("button", name="Picture only").click()
    expect(wax_card.locator(".heat")).to_be_hidden()
    expect(perforation_card.get_by_role("heading")).to_have_text("Tympanic perforation Serious")
    expect(blank_card.get_by_role("heading")).to_have_text("Needs review")
    expect(blank_card.locator(".reason")).to_contain_text("blank")
    expect(invalid_card.locator(".reason")).to_contain_text("Not an image")

    expect(page.locator("#cases input:checked")).to_have_count(0)
    wax_card.get_by_role("button", name="Save verdict").click()
    expect(wax_card.get_by_role("status")).to_have_text("Tick what you see first.")
    wax_card.get_by_role("checkbox", name="Earwax plug").check()
    wax_card.get_by_role("button", name="Confirm").click()
    correct_to_cholesteatoma(perforation_card)
    for card in (wax_card, perforation_card):
        expect(card.get_by_role("status")).to_have_text("Saved.")
    assert {feedback.predicted: feedback.labels for feedback in FeedbackRepository(store)} == {
        ("earwax_plug",): ("earwax_plug",),
        ("tympanic_perforation",): ("cholesteatoma",),
    }
    assert client.read_metric("images_total", site="local") == 3


def test_signing_in_and_dropping_an_image(page, start_server, sample_images):
    client, secret = (
        start_server(authenticator=Authenticator(allows_anonymous=False)),
        TokenFile().add_token("desk", "north"),
    )
    page.goto(client.server.url)
    for token in ("wrong", secret):
        page.get_by_label("Your site's token").fill(token)
        page.get_by_role("button", name="Sign in").click()
        expect(
            page.get_by_text("unknown or was revoked" if token == "wrong" else "Drop otoscopy")
        ).to_be_visible()
    data_transfer = page.evaluate_handle(
        """bytes => {
            const transfer = new DataTransfer();
            transfer.items.add(new File([new Uint8Array(bytes)], "ear.jpg"));
            return transfer;
        }""",
        list(sample_images[1]),
    )
    page.dispatch_event("#drop", "drop", {"dataTransfer": data_transfer})
    expect(page.locator(".verdict")).to_have_text("Earwax plug")
    assert client.read_metric("images_total", site="north") == 1
    expect(page.locator("#site")).to_have_text("Site north, validated")
    expect(page.locator("#unvalidated")).to_be_hidden()
    expect(page.locator("#drifted")).to_be_hidden()

    TokenFile().revoke_token("desk")
    page.get_by_role("checkbox", name="Earwax plug").check()
    page.get_by_role("button", name="Confirm").click()
    expect(page.get_by_role("status")).to_contain_text("Not saved: the token")
    expect(page.get_by_role("button", name="Sign in")).to_be_visible()


def test_an_unfamiliar_image_and_drift_are_shown(page, start_server):
    client = start_server()
    images = [render_ear_image(["normal"], ear, camera=CAMERAS["east"]) for ear in range(45)]
    client.predict(*images)
    page.goto(client.server.url)
    select_files(page, {"ear.jpg": images[0]})
    expect(page.locator(".verdict")).to_have_text("Needs review")
    expect(page.locator(".reason")).to_contain_text("otoflow adapt")
    expect(page.get_by_text("recent images have drifted")).to_be_visible()


def test_an_exam_prints_alone_and_leads_with_the_clinicians_verdict(page, start_server, sample_images):
    names = [f"{'clinic_visit_' * 12}{index}_{'LEFT' if index % 2 else 'RIGHT'}.jpg" for index in range(6)]
    page.set_viewport_size({"width": 360, "height": 740})
    card = open_card(page, start_server(), dict.fromkeys(names, sample_images[0]))
    assert card.locator(".file").evaluate("caption => caption.scrollWidth <= caption.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    card.get_by_label("Ear", exact=True).select_option("right")
    correct_to_cholesteatoma(card)
    expect(card.get_by_role("heading")).to_have_text("Cholesteatoma Serious")
    target_sizes = page.locator("button, select, summary, label").evaluate_all(
        "targets => targets.filter(target => target.checkVisibility())"
        ".map(target => Math.min(target.offsetWidth, target.offsetHeight))"
    )
    assert min(target_sizes) >= 44

    texts = list(map(extract_text, print_sheets(page)))
    assert [[name for name in names if name in text] for text in texts] == [[name] for name in names]
    card.get_by_role("checkbox", name="Stenosis").check()
    page.evaluate("() => { window.print = () => { window.hasPrinted = true; }; }")
    card.get_by_role("button", name="Print").click()
    assert page.evaluate("window.hasPrinted")
    [sheet] = print_sheets(page)
    for expected in (
        names[0],
        "Clinician's verdict Cholesteatoma Serious Model's answer: Normal",
        "Not saved: Stenosis, Cholesteatoma",
        "Ear Right",
        "Version 1",
        card.locator("time").inner_text(),
        card.locator(".answer-id").inner_text(),
        "Normal" + card.locator(".value").first.inner_text(),
        "Not assessed by the model, so not ruled out: Partial obstruction",
        "not a certified medical device",
    ):
        assert "".join(expected.split()) in extract_text(sheet)
    is_bar = (sheet.render(rev_byteorder=True).to_numpy()[..., :3] == (13, 116, 128)).all(-1)
    assert is_bar.sum(1).max() > 80


def test_a_tick_changed_during_a_save_is_shown_as_unsaved(page, start_server, store, sample_images):
    card = open_card(page, start_server(), {"ear.jpg": sample_images[1]})
    held_routes = []
    page.route("**/*:feedback", lambda route: held_routes.append(route), times=1)
    card.get_by_role("checkbox", name="Earwax plug").check()
    card.get_by_role("button", name="Confirm").click()
    card.get_by_role("checkbox", name="Tympanosclerosis").check()
    expect(card.get_by_role("status")).to_have_text("Saving…")
    held_routes.pop().continue_()
    expect(card.get_by_role("status")).to_contain_text("Not saved")
    expect(card.get_by_role("heading")).to_have_text("Earwax plug")

    dialog_types = []
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.dismiss()))
    with page.expect_event("dialog"):
        page.evaluate("setTimeout(() => location.reload())")
    card.get_by_role("button", name="Remove").click()
    card.get_by_role("button", name="Save correction").click()
    expect(card.get_by_role("status")).to_have_text("Saved.")
    [feedback] = FeedbackRepository(store)
    assert set(feedback.labels) == {"earwax_plug", "tympanosclerosis"}
    page.reload()
    assert dialog_types == ["beforeunload", "confirm"]


def test_each_card_shows_the_version_and_limits_of_its_answer(
    page, start_server, model, sample_images, tmp_path
):
    client = start_server()
    open_card(page, client, {"first.jpg": sample_images[0]})
    evidence = Evidence.from_model(model)
    counts = ConfusionCounts(true_positives=1, false_positives=0, false_negatives=19, true_negatives=50)
    labels = {"tympanic_perforation": evidence.overall.labels["tympanic_perforation"].replace(counts=counts)}
    sources = {"Local": evidence.overall.replace(labels=labels)}
    model_path = shutil.copytree(model.path, tmp_path / "unfit", copy_function=shutil.copyfile)
    model_path.chmod(0o700)
    (model_path / EVIDENCE_FILE).write_bytes(evidence.replace(sources=sources).to_json())
    client.server.service.swap_model(ModelDirectory.write_manifest(model_path, model.spec), "2")

    select_files(page, {"second.jpg": sample_images[0]})
    expect(page.locator(".version")).to_have_text(["Version 2, site local", "Version 1, site local"])
    new_limits, old_limits = page.locator(".limits").all()
    expect(new_limits).to_contain_text("unfit at this site for: Tympanic perforation", use_inner_text=True)
    expect(old_limits).not_to_contain_text("Tympanic perforation")
    expect(old_limits).to_contain_text("does not assess: Cholesteatoma, Foreign body", use_inner_text=True)


def test_a_failed_request_can_be_retried_or_removed(page, start_server, sample_images):
    page.clock.install()
    page.route("**/model", lambda route: route.abort(), times=1)
    page.goto(start_server().server.url)
    page.get_by_role("button", name="Retry").click()
    page.route("**/*:explain*", lambda route: None, times=2)
    select_files(page, {"first.jpg": sample_images[1], "second.jpg": sample_images[1]})
    page.locator(".case").last.get_by_role("button", name="Remove").click()
    expect(page.locator(".case")).to_be_focused()
    page.clock.fast_forward(31_000)
    expect(page.locator(".reason")).to_have_text("The server did not answer within 30 s.")
    page.route("**/*:explain*", lambda route: route.abort(), times=1)
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".reason")).to_have_text("The server cannot be reached.")
    page.get_by_role("button", name="Retry").click()
    expect(page.locator(".verdict")).to_have_text("Earwax plug")


def test_the_keyboard_saves_only_from_the_button_and_keeps_focus(page, start_server, store, sample_images):
    card = open_card(page, start_server(), {"ear.jpg": sample_images[1]})
    expect(page.get_by_role("log")).to_contain_text("ear.jpg: Earwax plug")
    card.get_by_role("checkbox", name="Earwax plug").press("Space")
    page.keyboard.press("Enter")
    expect(card.get_by_role("status")).to_have_text("Not saved: Earwax plug.")
    card.get_by_role("checkbox", name="None of these").press("Space")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")  # In the field for the patient id.
    expect(card.get_by_role("status")).to_have_text("Not saved: none of these.")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(card.get_by_role("status")).to_have_text("Saved.")
    expect(card.locator(".save")).to_be_focused()
    assert [feedback.labels for feedback in FeedbackRepository(store)] == [()]


def test_a_clip_or_a_group_of_stills_is_one_exam_with_its_side(page, start_server, sample_images):
    client = start_server()
    frame = render_frame("earwax_plug")
    page.goto(client.server.url)
    page.get_by_role("radio", name="Left").check()
    page.get_by_label("one exam").check()
    select_files(page, {"a.jpg": sample_images[1], "b.jpg": b"x", "c.jpg": sample_images[1]})
    select_files(page, {"clip.mp4": encode_video([blur_frame(frame), frame, frame])})
    expect(page.locator(".verdict")).to_have_text(["Earwax plug"] * 2)
    expect(page.locator(".side-name")).to_have_text(["Not given", "Left"])
    clip_card, group_card = page.locator(".case").all()
    expect(clip_card.locator(".frames")).to_contain_text("2 of 3 used")
    expect(clip_card.get_by_alt_text("Heat map for Earwax plug")).to_be_visible()
    expect(group_card.locator(".limits")).to_contain_text("Not used: b.jpg")
    assert client.read_metric("images_total", site="local") == 2


def test_a_contradiction_is_queried_and_the_reports_carry_the_verdict(
    page, start_server, store, sample_images
):
    card = open_card(page, start_server(), {"ear.jpg": sample_images[0]})
    card.get_by_role("button", name="DICOM report").click()
    expect(card.get_by_role("alert")).to_contain_text("give the patient's id")
    card.locator("summary").click()
    card.get_by_label("Patient id").fill("P 17")
    card.get_by_label("Ear", exact=True).select_option("left")
    card.get_by_role("checkbox", name="Normal").check()
    card.get_by_role("checkbox", name="Acute otitis media").check()
    page.once("dialog", lambda dialog: dialog.dismiss())
    card.locator(".save").click()
    expect(card.get_by_role("status")).to_have_text("Not saved: these findings contradict each other.")
    card.get_by_role("button", name="FHIR report").click()
    expect(card.get_by_role("alert")).to_contain_text("save the verdict first")
    page.once("dialog", lambda dialog: dialog.accept())
    card.locator(".save").click()
    expect(card.get_by_role("status")).to_have_text("Saved.")
    [feedback] = FeedbackRepository(store)
    assert feedback.reference == "P 17"
    assert "cholesteatoma" not in feedback.assessed
    card.get_by_label("I assessed these too").check()
    expect(card.get_by_role("status")).to_contain_text("Not saved")
    page.once("dialog", lambda dialog: dialog.accept())
    card.locator(".save").click()
    expect(card.get_by_role("status")).to_have_text("Saved.")
    [feedback] = FeedbackRepository(store)
    assert "cholesteatoma" in feedback.assessed

    def download_report(name):
        with page.expect_download() as download:
            card.get_by_role("button", name=name).click()
        return download.value.path()

    report = json.loads(download_report("FHIR report").read_bytes())["entry"][0]["resource"]
    assert report["status"] == "final"
    assert "Acute otitis media. Ear: left." in report["conclusion"]
    dataset = pydicom.dcmread(download_report("DICOM report"))
    assert (dataset.PatientID, dataset.VerificationFlag) == ("P 17", "VERIFIED")
