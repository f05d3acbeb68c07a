package tensorspan;

import java.io.Serializable;
import java.util.ArrayList;
import java.util.List;
import org.apache.spark.sql.catalyst.expressions.Alias;
import org.apache.spark.sql.catalyst.expressions.And;
import org.apache.spark.sql.catalyst.expressions.Attribute;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.IsNotNull;
import org.apache.spark.sql.catalyst.expressions.codegen.CodegenFallback;
import org.apache.spark.sql.catalyst.trees.TreeNode;
import org.apache.spark.sql.execution.ColumnarToRowExec;
import org.apache.spark.sql.execution.FilterExec;
import org.apache.spark.sql.execution.InputAdapter;
import org.apache.spark.sql.execution.ProjectExec;
import org.apache.spark.sql.execution.SparkPlan;
import org.apache.spark.sql.execution.WholeStageCodegenExec;
import org.apache.spark.sql.execution.adaptive.TableCacheQueryStageExec;
import org.apache.spark.sql.execution.columnar.InMemoryTableScanExec;

/** A plan that only filters and projects the columnar batches of one node, so that its rows need never be built. */
public final class BatchPlan implements Serializable {
    private static final long serialVersionUID = 1L;

    public final transient SparkPlan source;
    public final List inputs;  // the attributes of the batches' columns
    public final List conditions = new ArrayList();  // a row must pass these, in this order
    public final List outputs;

    private BatchPlan(SparkPlan source, List outputs) {
        this.source = source;
        this.inputs = new ArrayList(Scala.list(source.output()));
        this.outputs = new ArrayList(outputs);
    }

    /** Returns null unless the batches are certain to give the rows of `root`. */
    public static BatchPlan of(SparkPlan root) {
        List projections = new ArrayList();
        List filters = new ArrayList();
        SparkPlan plan = root;
        while (!(plan instanceof ColumnarToRowExec) && !isColumnarCache(plan)) {
            if (plan instanceof FilterExec) {
                filters.add(0, ((FilterExec) plan).condition());
            } else if (plan instanceof ProjectExec) {
                projections.add(Scala.list(((ProjectExec) plan).projectList()));
            } else if (!(plan instanceof WholeStageCodegenExec) && !(plan instanceof InputAdapter)) {
                return null;
            }
            if (!plan.subqueries().isEmpty()) {
                return null;
            }
            plan = childOf(plan);
        }
        SparkPlan source = plan instanceof ColumnarToRowExec ? childOf(plan) : plan;
        List outputs = projections.isEmpty() ? Scala.list(root.output()) : (List) projections.get(0);
        BatchPlan batchPlan = new BatchPlan(source, outputs);
        for (int i = 0; i < projections.size(); i++) {
            if (batchPlan.redefinesInput((List) projections.get(i))) {
                return null;
            }
        }
        for (int i = 0; i < filters.size(); i++) {
            batchPlan.addConditions((Expression) filters.get(i));
        }
        boolean isSafe = batchPlan.canEvaluate(batchPlan.conditions) && batchPlan.canEvaluate(batchPlan.outputs);
        return isSafe && VectorCopier.isSupported() ? batchPlan : null;
    }

    /** Returns the index of the batches' column that an expression merely names, or -1 if it computes something. */
    public int columnOf(Expression expression) {
        if (expression instanceof Alias) {
            return columnOf(((Alias) expression).child());
        }
        for (int i = 0; expression instanceof Attribute && i < inputs.size(); i++) {
            if (((Attribute) inputs.get(i)).exprId().equals(((Attribute) expression).exprId())) {
                return i;
            }
        }
        return -1;
    }

    /** Returns whether a projection computes a column under an input's own id, which would then seem unchanged. */
    private boolean redefinesInput(List projection) {
        for (int i = 0; i < projection.size(); i++) {
            if (projection.get(i) instanceof Alias && columnOf(((Alias) projection.get(i)).toAttribute()) >= 0) {
                return true;
            }
        }
        return false;
    }

    /** Splits a filter at each AND. Null checks go first, so no condition sees a row that Spark would spare it. */
    private void addConditions(Expression condition) {
        if (condition instanceof And) {
            addConditions(((And) condition).left());
            addConditions(((And) condition).right());
        } else if (condition instanceof IsNotNull && ((IsNotNull) condition).child() instanceof Attribute) {
            conditions.add(0, condition);
        } else {
            conditions.add(condition);
        }
    }

    /**
     * Returns whether the expressions read only the batches' columns, and mean the same on those as on rows. A random
     * one depends on the order of evaluation, and one without generated code may not know columnar lists and structs.
     */
    private boolean canEvaluate(List expressions) {
        for (int i = 0; i < expressions.size(); i++) {
            Expression expression = (Expression) expressions.get(i);
            if (!expression.deterministic() || expression instanceof CodegenFallback) {
                return false;
            }
            if (expression instanceof Attribute && columnOf(expression) < 0) {
                return false;
            }
            if (!canEvaluate(Scala.list(((TreeNode) expression).children()))) {
                return false;
            }
        }
        return true;
    }

    /** A cache can give rows too, so Spark plans no conversion above it. */
    private static boolean isColumnarCache(SparkPlan plan) {
        return (plan instanceof InMemoryTableScanExec || plan instanceof TableCacheQueryStageExec)
            && plan.supportsColumnar();
    }

    private static SparkPlan childOf(SparkPlan plan) {
        return (SparkPlan) Scala.list(plan.children()).get(0);
    }
}
