package tensorspan;

import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import org.apache.spark.TaskContext;
import org.apache.spark.sql.catalyst.expressions.BasePredicate;
import org.apache.spark.sql.catalyst.expressions.Expression;
import org.apache.spark.sql.catalyst.expressions.Predicate$;
import org.apache.spark.sql.catalyst.expressions.UnsafeProjection;
import org.apache.spark.sql.catalyst.expressions.UnsafeProjection$;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;
import org.apache.spark.sql.vectorized.ColumnVector;
import org.apache.spark.sql.vectorized.ColumnarBatch;

/**
 * Fills messages from Spark's columnar batches. Spark's own generated code evaluates the filters and any computed
 * outputs, one row at a time. All other outputs are copied one vector at a time.
 */
public final class BatchMessages extends Messages {
    private static final int FIRST_ROWS = 8;  // These show how large a row is.

    private final Iterator batches;
    private final BasePredicate[] conditions;
    private final int[] sourceColumns;  // for each output, its column in the batches, or -1 if it is computed
    private final VectorCopier[] copiers;
    private final UnsafeProjection computation;
    private final Column computed;  // a struct of the computed outputs

    private ColumnarBatch batch;
    private int[] selected = new int[0];  // the batch's rows that pass the filters
    private int[] runStarts = new int[1];
    private int selectedCount;
    private int nextSelected;

    public BatchMessages(Iterator batches, String layout, long messageBytes, BatchPlan plan) {
        super(layout, messageBytes);
        this.batches = batches;
        conditions = new BasePredicate[plan.conditions.size()];
        for (int i = 0; i < conditions.length; i++) {
            conditions[i] = Predicate$.MODULE$.create((Expression) plan.conditions.get(i), Scala.seq(plan.inputs));
            conditions[i].initialize(TaskContext.getPartitionId());
        }
        sourceColumns = new int[plan.outputs.size()];
        copiers = new VectorCopier[sourceColumns.length];
        List expressions = new ArrayList();
        List computedColumns = new ArrayList();
        for (int i = 0; i < sourceColumns.length; i++) {
            Expression output = (Expression) plan.outputs.get(i);
            sourceColumns[i] = plan.columnOf(output);
            if (sourceColumns[i] >= 0) {
                copiers[i] = new VectorCopier(root.children[i], output.dataType());
            } else {
                expressions.add(output);
                computedColumns.add(root.children[i]);
            }
        }
        computed = Column.structOf(computedColumns);
        computation = UnsafeProjection$.MODULE$.create(Scala.seq(expressions), Scala.seq(plan.inputs));
        computation.initialize(TaskContext.getPartitionId());
    }

    /** Asks for the next batch only once this one is used up, because even `batches.hasNext` may overwrite it. */
    public boolean hasNext() {
        while (nextSelected == selectedCount && batches.hasNext()) {
            batch = (ColumnarBatch) batches.next();
            selectRows();
        }
        return nextSelected < selectedCount;
    }

    protected void appendRows() {
        long rows = 0;
        long rowsThatFit = FIRST_ROWS;
        while (rowsThatFit > 0 && hasNext()) {
            int count = (int) Math.min(rowsThatFit, (long) (selectedCount - nextSelected));
            appendSelected(nextSelected, nextSelected + count);
            nextSelected += count;
            rows += count;
            long bytes = Math.max(bufferedBytes(), rows);
            sizeBuffersOnce(bytes);
            // The rows so far may be unusually small, so they vouch for only a few times as many.
            rowsThatFit = Math.min((messageBytes - bytes) * rows / bytes, 8 * rows);
        }
        computed.finish();
    }

    private void selectRows() {
        selectedCount = batch.numRows();
        nextSelected = 0;
        if (selected.length < selectedCount) {
            selected = new int[selectedCount];
            runStarts = new int[selectedCount + 1];
        }
        for (int row = 0; row < selectedCount; row++) {
            selected[row] = row;
        }
        for (int i = 0; i < conditions.length; i++) {
            int kept = 0;
            for (int k = 0; k < selectedCount; k++) {
                selected[kept] = selected[k];
                kept += conditions[i].eval(batch.getRow(selected[k])) ? 1 : 0;
            }
            selectedCount = kept;
        }
    }

    /** Appends the rows from `selected[from]` up to `selected[to]`, in runs of consecutive ones. */
    private void appendSelected(int from, int to) {
        int runs = 0;
        for (int k = from; k < to; k++) {
            if (k == from || selected[k] != selected[k - 1] + 1) {
                runStarts[runs++] = k;
            }
        }
        runStarts[runs] = to;
        for (int i = 0; i < copiers.length; i++) {
            if (copiers[i] != null) {
                ColumnVector vector = batch.column(sourceColumns[i]);
                for (int run = 0; run < runs; run++) {
                    copiers[i].append(vector, selected[runStarts[run]], runStarts[run + 1] - runStarts[run]);
                }
            }
        }
        for (int k = from; k < to && computed.children.length > 0; k++) {
            UnsafeRow row = computation.apply(batch.getRow(selected[k]));
            computed.appendStruct(row.getBaseObject(), row.getBaseOffset());
        }
    }
}
