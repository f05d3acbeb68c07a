package tensorspan;

import java.util.Iterator;
import org.apache.spark.api.java.function.FlatMapFunction;

/** Turns a partition into messages. Its elements are columnar batches if there is a `BatchPlan`, and otherwise rows. */
public final class Encoder implements FlatMapFunction {
    private static final long serialVersionUID = 1L;

    private final String layout;
    private final long messageBytes;
    private final BatchPlan batchPlan;

    public Encoder(String layout, long messageBytes, BatchPlan batchPlan) {
        this.layout = layout;
        this.messageBytes = messageBytes;
        this.batchPlan = batchPlan;
    }

    public Iterator call(Object elements) {
        return encode((Iterator) elements, Long.MAX_VALUE);
    }

    /** `maxRows` applies to rows only, because a query with a limit gets no `BatchPlan`. */
    public Messages encode(Iterator elements, long maxRows) {
        if (batchPlan == null) {
            return new RowMessages(elements, layout, messageBytes, maxRows);
        }
        return new BatchMessages(elements, layout, messageBytes, batchPlan);
    }
}
