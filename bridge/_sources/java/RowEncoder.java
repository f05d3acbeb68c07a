package tensorspan;

import java.util.Iterator;
import org.apache.spark.api.java.function.FlatMapFunction;

/** Turns a partition's rows into messages. */
public final class RowEncoder implements FlatMapFunction {
    private static final long serialVersionUID = 1L;

    private final String layout;
    private final long messageBytes;

    public RowEncoder(String layout, long messageBytes) {
        this.layout = layout;
        this.messageBytes = messageBytes;
    }

    public Iterator call(Object rows) {
        return encode((Iterator) rows, Long.MAX_VALUE);
    }

    public Messages encode(Iterator rows, long maxRows) {
        return new Messages(rows, layout, messageBytes, maxRows);
    }
}
