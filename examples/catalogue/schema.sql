CREATE TABLE product (
    id INTEGER PRIMARY KEY,
    sku VARCHAR(40) NOT NULL UNIQUE,
    price NUMERIC(10, 2),
    barcode VARCHAR(14),
    is_active BOOLEAN,
    released_on DATE,
    note TEXT
);
CREATE TABLE product_name (
    product_id INTEGER,
    locale VARCHAR(5),
    name TEXT,
    PRIMARY KEY (product_id, locale)
);
CREATE TABLE stock (
    product_id INTEGER,
    store VARCHAR(2),
    quantity INTEGER,
    PRIMARY KEY (product_id, store)
);
CREATE TABLE translation (
    id INTEGER PRIMARY KEY,
    glossary_key VARCHAR(100),
    locale VARCHAR(5),
    value TEXT
);

-- The products themselves come from products.csv.
INSERT INTO product_name VALUES
    (1, 'de_DE', 'Wasserkocher'), (1, 'en_US', 'Kettle'), (2, 'de_DE', 'Becher'), (2, 'en_US', 'Mug');
INSERT INTO stock VALUES (1, 'DE', 5), (1, 'AT', 2), (2, 'DE', 40), (2, 'AT', 0);
INSERT INTO translation VALUES
    (1, 'cart.add', 'de_DE', 'In den Warenkorb'), (2, 'cart.add', 'en_US', 'Add to cart');
