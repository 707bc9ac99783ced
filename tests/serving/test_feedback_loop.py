"""The whole loop in Chromium: upload, correct, export labels, adapt, promote, and get another answer."""

import threading
import time

from playwright.sync_api import expect

from otoflow.data.synthetic import render_ear_image
from otoflow.promotion.alias_watcher import AliasWatcher
from otoflow.promotion.promote import promote_version
from otoflow.registry.register import register_version
from tests.serving.test_page import browser, open_card, page  # noqa: F401 (fixtures)

NEW_LABEL = "serous_otitis_media"
TITLES = {NEW_LABEL: "Serous otitis media", "normal": "Normal", "earwax_plug": "Earwax plug"}


def test_corrections_on_the_page_change_the_promoted_models_answer(
    page,  # noqa: F811
    start_server,
    model,
    cli,
    write_labelled_source,
    tmp_path,
):
    assert NEW_LABEL not in model.spec.labels
    register_version(model)
    promote_version("challenger", None)
    watcher = AliasWatcher("champion")
    client = start_server(watcher.load_initial_version()[1])
    unseen_file = {"unseen.jpg": render_ear_image([NEW_LABEL], ear=999)}
    expect(open_card(page, client, unseen_file).get_by_role("heading")).not_to_contain_text(TITLES[NEW_LABEL])

    labels = {f"{index}.jpg": list(TITLES)[index % 3] for index in range(24)}
    files = {
        name: render_ear_image([label], ear=100 + index) for index, (name, label) in enumerate(labels.items())
    }
    patients = "image,patient\n" + "".join(f"{name},p{index}\n" for index, name in enumerate(files))
    source = write_labelled_source(files | {"labels.csv": patients})
    open_card(page, client, files)
    for card, label in zip(page.locator(".case").all(), labels.values(), strict=True):
        card.locator("summary").click()
        card.get_by_label("I assessed these too").check()
        card.get_by_role("checkbox", name=TITLES[label]).check()
        card.locator(".save").click()
        expect(card.get_by_role("status")).to_have_text("Saved.")

    label_file = tmp_path / "verdicts.csv"
    label_file.write_text(cli("feedback", "--labels-for", source).stdout)
    cli("adapt", source, "--site", "local", "--labels", label_file)
    assert "Version 2 is champion." in cli("promote", "challenger").stdout

    stop_event = threading.Event()
    thread = threading.Thread(target=watcher.watch_alias, args=(client.server.service.swap_model, stop_event))
    thread.start()
    try:
        deadline = time.monotonic() + 120
        while client.get("/model").json()["model_version"] != "2":
            assert time.monotonic() < deadline
            time.sleep(0.2)
    finally:
        stop_event.set()
        thread.join()
    expect(open_card(page, client, unseen_file).get_by_role("heading")).to_have_text(TITLES[NEW_LABEL])
