package tensorspan;

import java.util.Iterator;
import org.apache.spark.sql.catalyst.expressions.UnsafeRow;

/** Fills messages from Spark's "unsafe" rows. */
public final class RowMessages extends Messages {
    private final Iterator rows;
    private long rowsLeft;
    private UnsafeRow pendingRow;  // taken from `rows`, and left for the next message

    public RowMessages(Iterator rows, String layout, long messageBytes, long maxRows) {
        super(layout, messageBytes);
        this.rows = rows;
        rowsLeft = maxRows;
    }

    public boolean hasNext() {
        return pendingRow != null || (rowsLeft > 0 && rows.hasNext());
    }

    protected void appendRows() {
        long taken = 0;
        while (hasNext()) {
            UnsafeRow row = pendingRow != null ? pendingRow : (UnsafeRow) rows.next();
            pendingRow = null;
            if (taken > 0 && taken + row.getSizeInBytes() > messageBytes) {
                pendingRow = row;  // it stays valid, since `rows` isn't touched before it is used
                return;
            }
            root.appendStruct(row.getBaseObject(), row.getBaseOffset());
            taken += row.getSizeInBytes();
            rowsLeft--;
            sizeBuffersOnce(taken);
        }
    }
}
