import json

import pytest
from playwright.sync_api import sync_playwright
from sklearn import metrics

from foldstream import Classifier, FoldstreamError
from foldstream_stream import synthetic
from tests.encoders import run, train
from tests.serving import program

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> 好'


def test_the_figures_equal_scikit_learn(bundle, posts, posts_file, tmp_path):
    run("evaluate", bundle, posts_file, "--report", tmp_path / "a.html")
    found = json.loads((tmp_path / "a.json").read_text())["targets"]["mood"]
    answers = [each["predictions"]["mood"] for each in Classifier(bundle).predict(posts)]
    truth, chosen = [post["mood"] for post in posts], [each["label"] for each in answers]
    assert found["confusion"] == metrics.confusion_matrix(truth, chosen).tolist()
    assert found["kappa"] == pytest.approx(metrics.cohen_kappa_score(truth, chosen))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(truth, chosen, average="macro"))
    area = metrics.roc_auc_score(
        [each == "neutral" for each in truth], [each["probabilities"]["neutral"] for each in answers]
    )
    assert found["curves"]["neutral"]["roc_area"] == pytest.approx(area, abs=1e-4)
    assert found["interval"][0] < found["macro_f1"] < found["interval"][1]


def test_training_reports_each_stage_and_other_classifiers(bundle):
    found = json.loads(bundle.with_name("bundle.report.json").read_text())
    stages, rivals = (found["targets"]["mood"][key] for key in ("stages", "rivals"))
    assert list(stages) == [
        "TF-IDF",
        "Text model",
        "+ metadata",
        "+ aggregates",
        "As shipped",
    ]
    assert stages["+ aggregates"]["macro_f1"] > stages["Text model"]["macro_f1"]
    assert all(
        rivals[name]["macro_f1"] > 0.6
        for name in ("CatBoost", "Logistic regression", "Random forest", "k-NN")
    )
    assert len(found["folds"][0]["epochs"]) == 3


@pytest.mark.parametrize("name", ["a.html", "a.json"])
def test_only_a_report_is_overwritten(bundle, posts_file, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FoldstreamError, match="would overwrite"):
        run("evaluate", bundle, posts_file, "--report", tmp_path / "a.html")


def test_a_browser_shows_the_page_alone_and_texts_stay_text(tmp_path):
    executable = program("chromium")
    rows = [
        post
        | {
            "text": f"{MARKUP} {post['text']}",
            "mood": post["mood"].replace("neutral", MARKUP),
            "tag": "#" in post["text"],
        }
        for post in synthetic.posts(600)
    ]
    train(tmp_path, rows, "--text=text", "--label=mood", "--label=tag", "--encoder=bow", "--learning-curve")
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=executable).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "bundle.report.html").as_uri())
        assert len(requests) == 1 and page.locator("img, script").count() == 0
        assert (
            page.locator("section", has_text="Most confident mistakes")
            .first.locator("td")
            .first.inner_text()
            .startswith(MARKUP)
        )
        assert (
            page.get_by_role("img", name="Learning curve").locator("polyline").bounding_box()["width"] > 100
        )
        second = page.get_by_role("heading", name="Confusion", include_hidden=True).nth(1)
        assert not second.is_visible()
        page.locator("summary", has_text="tag:").click()
        assert second.is_visible()
