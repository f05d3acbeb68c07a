"""The stages, with Spark's own pipelines, evaluators and tuners."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.classification import NaiveBayes
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator, RegressionEvaluator
from pyspark.ml.feature import StringIndexer, VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder, TrainValidationSplit, TrainValidationSplitModel
from sklearn.metrics import log_loss, roc_auc_score

from tensorspan import jobs
from tensorspan.jobs import JobError
from tensorspan.jobs._spark_ml import fits
from tensorspan.jobs.ml import (
    TensorspanClassifier,
    TensorspanClassifierModel,
    TensorspanRegressor,
    TensorspanRegressorModel,
)

SMALL = {"maxIter": 3, "learningRate": 0.05, "hiddenLayers": [8], "embeddingDim": 4}
LINEAR = {"modelName": "lr", "maxIter": 3, "learningRate": 0.2}
ROWS = """
    SELECT *, double(a + b / 2 + noise > 1.2) AS label, array(0, 1, 3)[int(id % 3)] AS kind, 10 * a - 5 * b AS amount
    FROM (
        SELECT id, rand(1) AS a, rand(2) AS b, rand(3) AS noise, string(id % 3) AS `shop.name` FROM range(0, 900, 1, 2)
    )
"""


@pytest.fixture(scope="module")
def frame(spark):
    return spark.sql(ROWS)


@pytest.fixture
def preparations(monkeypatch):
    """A list that gets an entry whenever a stage runs the ETL."""
    calls = []
    monkeypatch.setattr(fits, "prepare", lambda *args, **options: calls.append(jobs.prepare(*args, **options)))
    return calls


@pytest.mark.slow
@pytest.mark.extended
def test_a_whole_pipeline_is_tuned_and_saved(frame, tmp_path):
    classifier = TensorspanClassifier(maxIter=3, hiddenLayers=[8], embeddingDim=4)
    pipeline = Pipeline(stages=[VectorAssembler(inputCols=["a", "b"], outputCol="features"), classifier])
    grid = ParamGridBuilder().addGrid(classifier.learningRate, [0.05]).build()
    tuner = TrainValidationSplit(estimator=pipeline, estimatorParamMaps=grid, evaluator=BinaryClassificationEvaluator())
    tuned = tuner.setSeed(0).fit(frame)
    assert tuned.validationMetrics[0] > 0.8
    assert tuned.bestModel.stages[1].run.config["optimizer"]["learning_rate"] == 0.05

    tuned.save(str(tmp_path / "tuned"))
    loaded = TrainValidationSplitModel.load(str(tmp_path / "tuned"))
    assert loaded.transform(frame).collect() == tuned.transform(frame).collect()
    assert loaded.getEstimator().getStages()[1].getEmbeddingDim() == 4


@pytest.mark.slow
def test_a_cross_validator_as_the_last_stage_prepares_each_fold_once(frame, tmp_path, preparations):
    classifier = TensorspanClassifier(modelName="lr", maxIter=3)
    grid = ParamGridBuilder().addGrid(classifier.learningRate, [1e-9, 0.05]).build()
    evaluator = BinaryClassificationEvaluator()
    tuner = CrossValidator(
        estimator=classifier, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2, parallelism=2
    )
    fitted = Pipeline(stages=[VectorAssembler(inputCols=["a", "b"], outputCol="features"), tuner]).fit(frame)
    assert len(preparations) == 3  # each fold, and then all rows
    slow, fast = fitted.stages[1].avgMetrics
    assert fast > 0.8 and fast != slow
    assert fitted.stages[1].bestModel.getLearningRate() == (0.05 if fast > slow else 1e-9)

    fitted.save(str(tmp_path / "fitted"))
    assert PipelineModel.load(str(tmp_path / "fitted")).transform(frame).collect() == fitted.transform(frame).collect()


def test_a_classifier_of_plain_columns_gives_what_sparks_evaluators_read(frame, tmp_path):
    model = TensorspanClassifier(featuresCol=["a", "b", "shop.name"], **SMALL).fit(frame)
    scored = model.transform(frame)
    assert scored.dtypes == [
        *frame.dtypes,
        ("rawPrediction", "vector"),
        ("probability", "vector"),
        ("prediction", "double"),
    ]
    rows = scored.toPandas()
    probabilities = np.stack(rows.probability)
    margins = np.stack(rows.rawPrediction)
    assert probabilities[:, 1] == pytest.approx(model.run.predict(rows[["a", "b", "shop.name"]]), abs=1e-6)
    assert probabilities == pytest.approx(1 / (1 + np.exp(-margins)))
    assert rows.prediction.tolist() == probabilities.argmax(axis=1).tolist() and model.numClasses == 2
    auc = BinaryClassificationEvaluator(numBins=0).evaluate(scored)
    assert auc == pytest.approx(roc_auc_score(rows.label, probabilities[:, 1])) and auc > 0.8
    assert sorted(model.run.transform.columns) == ["a", "b", "shop.name"] and model.run.metrics["test"] is None

    cautious = pickle.loads(pickle.dumps(model)).setThresholds([0.2, 0.8]).transform(frame).toPandas()
    assert cautious.prediction.tolist() == (probabilities[:, 1] > 0.8).tolist() != rows.prediction.tolist()
    with pytest.raises(JobError, match="thresholds must be above 0, except that one may be 0"):
        model.transform(frame, {model.thresholds: [0, 0]})

    renamed = model.transform(frame, {model.predictionCol: "class", model.rawPredictionCol: ""})
    assert renamed.columns == [*frame.columns, "probability", "class"]
    with pytest.raises(JobError, match="set rawPredictionCol to another name"):
        model.transform(scored)

    path = str(tmp_path / "a model")
    model.setPredictionCol("p").save(path)
    loaded = TensorspanClassifierModel.load(path)
    loaded.write().overwrite().save(path)
    assert TensorspanClassifierModel.load(path).transform(frame).collect() == scored.collect()
    assert loaded.uid == model.uid and loaded.getPredictionCol() == "p"
    assert jobs.load(f"{path}/run").metrics == model.run.metrics
    with pytest.raises(JobError, match="holds a TensorspanClassifierModel"):
        TensorspanRegressorModel.load(path)


@pytest.mark.filterwarnings("ignore:column .* all but gives")
def test_a_class_keeps_its_place_when_a_lesser_one_is_missing(frame):
    model = TensorspanClassifier(featuresCol=["shop.name"], labelCol="kind", **LINEAR).fit(frame)
    scored = model.transform(frame)
    rows = scored.toPandas()
    probabilities = np.stack(rows.probability)
    assert rows.prediction.tolist() == rows.kind.tolist() and model.numClasses == 4 and not probabilities[:, 2].any()
    loss = MulticlassClassificationEvaluator(labelCol="kind", metricName="logLoss").evaluate(scored)
    assert loss == pytest.approx(log_loss(rows.kind, probabilities, labels=range(4)), abs=1e-9)


def test_the_labels_metadata_counts_the_classes_so_a_fold_may_lack_a_rare_one(frame, tmp_path):
    named = frame.selectExpr("a", "IF(id = 0, 'rare', string(label)) AS name", "id")
    stages = [StringIndexer(inputCol="name", outputCol="label"), VectorAssembler(inputCols=["a"], outputCol="features")]
    rows = Pipeline(stages=stages).fit(named).transform(named)
    fold = rows.where("id > 0")
    model = TensorspanClassifier(modelName="lr", maxIter=1, thresholds=[1, 1, 0]).fit(fold)
    model.save(str(tmp_path / "model"))
    scored = TensorspanClassifierModel.load(str(tmp_path / "model")).transform(rows)

    found = scored.toPandas()
    probabilities = np.stack(found.probability)
    of_label = probabilities[np.arange(len(found)), found.label.astype(int)]
    loss = MulticlassClassificationEvaluator(metricName="logLoss").evaluate(scored)
    assert probabilities.shape == (900, 3) and loss == pytest.approx(-np.log(of_label.clip(1e-15)).mean())
    assert found.prediction.tolist() == probabilities.argmax(axis=1).tolist()  # 0 / 0 never wins, as in Spark
    sparks = NaiveBayes().fit(rows).transform(rows)
    assert [field.metadata for field in scored.schema] == [field.metadata for field in sparks.schema]


def test_a_regressor_takes_weights_and_validation_rows(frame):
    rows = frame.selectExpr("a", "b", "IF(id % 2 = 0, amount, 5) AS amount", "1 - id % 2 AS w", "id < 200 AS held")
    options = {"featuresCol": ["a", "b"], "labelCol": "amount", "weightCol": "w", "validationIndicatorCol": "held"}
    model = TensorspanRegressor(**options, **SMALL).fit(rows)
    assert model.run.metrics["valid"]["rows"] == 100 and sorted(model.run.transform.columns) == ["a", "b"]
    assert RegressionEvaluator(labelCol="amount", metricName="r2").evaluate(model.transform(frame)) > 0.9


def test_settings_of_the_model_share_one_preparation(frame, tmp_path, preparations):
    estimator = TensorspanClassifier(featuresCol=["a"], modelName="lr", maxIter=1, workDir=tmp_path)
    maps = [{estimator.seed: 1}, {estimator.featuresCol: ["b"]}, {estimator.maxIter: 2}]
    models = estimator.fit(frame, maps)
    trains = [model.run.config["train"] for model in models]
    assert len(preparations) == 2 and [(train["seed"], train["epochs"]) for train in trains] == [(1, 1), (0, 1), (0, 2)]
    assert [list(model.run.transform.columns) for model in models] == [["a"], ["b"], ["a"]]
    assert len(list(tmp_path.iterdir())) == 3  # the data is gone


def test_params_override_the_config_and_are_saved(spark, tmp_path):
    config = {"model": {"name": "fm", "embedding_dim": 2}, "train": {"epochs": 7}}
    estimator = TensorspanRegressor(config=config).setMaxIter(1).setParams(learningRate=0.5)
    estimator.save(str(tmp_path / "estimator"))
    found = TensorspanRegressor.load(str(tmp_path / "estimator"))._training_config()
    assert found["model"] == config["model"] and found["train"] == {"epochs": 1}
    assert found["optimizer"] == {"learning_rate": 0.5}
    assert "embeddingDim: the width of each feature's vector (default: 16)" in estimator.explainParams()
    with pytest.raises(TypeError, match="Did you mean 'featuresCol'"):
        TensorspanClassifier(features_col="x")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"featuresCol": None}, r"no column 'features'.*featuresCol=\['id', 'a', 'b'\]"),
        ({"featuresCol": ["a", "label"]}, "featuresCol has 'label'"),
        ({"labelCol": "shop.name"}, "is string. Number the classes from 0, as StringIndexer does"),
        ({"labelCol": "amount"}, "holds -4.*TensorspanRegressor"),
        ({"validationIndicatorCol": "id"}, "Cast it to boolean"),
        ({"config": {"data": {"label": "kind"}}}, "Use labelCol instead"),
        ({"thresholds": [0.5, 0.2, 0.3]}, "thresholds has 3 entries, and there are 2 classes"),
        ({"modelName": "deepmf"}, "Did you mean 'deepfm'"),
    ],
)
def test_a_wrong_param_names_its_fix(frame, params, message):
    with pytest.raises(JobError, match=message):
        TensorspanClassifier(**{"featuresCol": ["a"]} | params).fit(frame)


def test_a_stored_model_still_scores_and_a_newer_one_is_refused(spark, tmp_path):
    path = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "stage-1", tmp_path / "stage")
    row = TensorspanClassifierModel.load(str(path)).transform(spark.sql("SELECT 'a' AS shop")).first()
    assert row.p == 1 and row.probability[1] == pytest.approx(0.5427, abs=1e-4)
    (metadata,) = (path / "metadata").glob("part-*")
    metadata.write_text(metadata.read_text().replace('FormatVersion":1', 'FormatVersion":99'))
    with pytest.raises(JobError, match="Upgrade tensorspan"):
        TensorspanClassifierModel.load(str(path))


def test_a_stored_model_of_version_2_keeps_its_thresholds(spark, tmp_path):
    """It was saved from the model above, so the two share a run."""
    fixtures = Path(__file__).parents[1] / "fixtures"
    path = shutil.copytree(fixtures / "stage-2", tmp_path / "stage")
    shutil.copytree(fixtures / "stage-1" / "run", path / "run")
    model = TensorspanClassifierModel.load(str(path))
    row = model.transform(spark.sql("SELECT 'a' AS shop")).first()
    assert model.getThresholds() == [0.4, 0.6] and row.p == 0 and row.probability[1] > 0.5
